"""The work and the output of the commands that read the store. Slow to import."""
