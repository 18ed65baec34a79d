"""The suites behind `accel bench`. docs/benchmarks.md gives the method and the format of the results."""
