"""A package, so that its server is stopped when its last test ends."""
