"""Embeddings, classification and scores: their prompts and their results. The API and `LLM` both use it."""
