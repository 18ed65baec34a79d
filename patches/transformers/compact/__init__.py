"""`compact=True`: a batch without its padding, and with what its rows share only once."""
