"""`make bench-gpu`: the engine on one GPU, beside the hardware's limits and torch's own kernels."""
