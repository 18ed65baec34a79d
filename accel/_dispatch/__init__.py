"""How a call to an op reaches a kernel that has been checked."""
