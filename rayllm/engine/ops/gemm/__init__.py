"""Batch-invariant GEMMs: 16-bit, FP8, quantized and LoRA."""
