"""The image and video processors of the vision families. NumPy and PIL are imported only once a processor runs."""
