"""A step's inputs from the device's tables, and copies of cache pages."""
