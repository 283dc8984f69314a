"""Paged attention, and the way into the KV cache."""
