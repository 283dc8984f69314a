"""The worker actors of one engine: their placement, and the transport to them."""
