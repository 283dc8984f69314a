"""An LLM server native to Ray Serve, with its own engine."""
