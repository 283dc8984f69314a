"""The engine: a host side that schedules and a worker side that computes. They meet at `step`."""
