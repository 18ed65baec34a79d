"""The benchmarks of `accel bench`. docs/reference/benchmark-method.md describes how they measure."""
