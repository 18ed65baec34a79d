"""Several samples in one row, each of which attends to itself alone."""
