"""The stored format. Every stored name, default and enum value is spelled out here.

The core's names and defaults may change, but these may not: every release reads what earlier ones
wrote. A new field needs a default, which is what an older document means by leaving it out.
"""
