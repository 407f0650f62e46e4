"""The built-in drivers. Each module is named after its `driver.type`, and sets `DRIVER`."""
