"""What the host and the worker both know of images."""
