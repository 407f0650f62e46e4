"""What the tests share: real processes, and ways to wait for them."""
