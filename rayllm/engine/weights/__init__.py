"""Reads a checkpoint's tensors, and cuts them for a rank."""
