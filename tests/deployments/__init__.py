"""A package, so that its Ray is shut down when its last test ends."""
