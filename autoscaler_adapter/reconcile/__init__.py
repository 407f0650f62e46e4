"""The loop that drives backends to match what is stored, and the lease that it runs under."""
