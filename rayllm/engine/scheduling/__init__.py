"""Decides who runs in each step, and in which cache blocks."""
