"""How kernels see their tensors: what the backends that work on raw memory have in common."""
