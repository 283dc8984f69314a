"""Proposes tokens for the next step to check. A bad draft costs time, and never changes a token."""
