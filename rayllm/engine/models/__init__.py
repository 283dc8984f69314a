"""The one decoder, and the families that describe it."""
