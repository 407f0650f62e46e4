"""The private mongod that `serve` installs and runs when the config names no MongoDB."""
