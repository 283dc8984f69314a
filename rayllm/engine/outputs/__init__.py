"""Turns the tokens of sequences into the text of requests."""
