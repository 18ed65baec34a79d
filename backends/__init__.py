"""The built-in backends, one package for each device type. They know devices and no model."""
