"""The CloudProvider service. Reads come from memory; writes go through the store."""
