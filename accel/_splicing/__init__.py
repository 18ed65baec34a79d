"""How a patch changes a host's function, and when."""
