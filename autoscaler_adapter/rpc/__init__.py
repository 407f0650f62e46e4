"""The CloudProvider service that the autoscaler calls.

Reads are answered from the reply cache, and writes go through the store.
"""
