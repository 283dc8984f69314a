"""A model's deployment: sending tokens, reporting and autoscaling."""
