"""The deployment that speaks HTTP: routing, resuming, and receiving tokens."""
