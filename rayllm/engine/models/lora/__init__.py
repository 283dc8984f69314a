"""Where LoRA adapters apply, and how they reach the device."""
