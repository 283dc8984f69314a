"""Draft heads: a layer or so that drafts from the target's hidden states. `worker/head_runner.py` runs them."""
