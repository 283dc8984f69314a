"""The quantized formats. Each only says how to read its tensors; a few kernels serve them all."""
