"""What to do about Node objects: which to delete or patch, and which machines have none."""
