"""Each operation's CUDA kernel beside its PyTorch reference, which is also the CPU path."""
