"""What there is to choose from: ops, kernels, backends and patches, and the options that switch them."""
