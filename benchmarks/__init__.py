"""The suites behind `accel bench`. docs/reference/benchmark-method.md gives the method and the format of the results."""
