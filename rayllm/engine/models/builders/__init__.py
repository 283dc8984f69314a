"""Build one rank's layers from their specs and a checkpoint's tensors."""
