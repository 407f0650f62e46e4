"""The checks behind `doctor`. They read everything and change nothing.

`run` and `kubernetes` gather the inputs, and `findings` declares the checks and their order. Each
other module judges one subject.
"""
