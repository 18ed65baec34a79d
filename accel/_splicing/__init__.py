"""How a patch changes an upstream function, and when."""
