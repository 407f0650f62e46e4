"""Replacing machines: the only code that deletes one on its own judgement.

`steps` begins replacements and moves them on, `marks` says which Nodes to cordon and annotate, and
`drain` says which pods to evict and when the machine may go. All three ask `situation`.
"""
