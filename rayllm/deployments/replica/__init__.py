"""A model's deployment: sending tokens, and reporting."""
