"""The Kubernetes API. Import it only once `kubernetes` is known to be set: it is slow to load."""
