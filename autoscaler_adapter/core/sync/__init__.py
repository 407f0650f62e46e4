"""What a listing means for the records of a pool, and which driver call is due next."""
