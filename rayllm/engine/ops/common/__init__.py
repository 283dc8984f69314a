"""The CUDA extension, and transfers to the device."""
