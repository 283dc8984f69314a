"""The HTTP dialects. Nothing here imports Ray."""
