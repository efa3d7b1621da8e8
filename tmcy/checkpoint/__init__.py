"""Hugging Face checkpoints as files: finding them, their weight formats, and bringing their tensors to a device."""

from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.hub import locate

__all__ = ["CheckpointError", "locate"]
