"""`reuse=True`: the vision encoder's features, and the keys and values of `generate`, kept between calls."""
