"""The plain HTTP port of `serve`: probes for the kubelet, and metrics for Prometheus."""
