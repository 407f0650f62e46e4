"""What the autoscaler and an operator can ask of a pool, and which machine a Node means."""
