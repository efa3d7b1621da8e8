"""LoRA adapters: reading PEFT's format, one rank's copies on its device, and choosing them in a step."""
