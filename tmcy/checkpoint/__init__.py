"""Hugging Face checkpoints: finding them, reading their configs and loading their weights."""

from tmcy.checkpoint.config import ModelConfig, read_config
from tmcy.checkpoint.fields import CheckpointError
from tmcy.checkpoint.hub import locate
from tmcy.checkpoint.weights import LayerWeights, ModelWeights

__all__ = ["CheckpointError", "LayerWeights", "ModelConfig", "ModelWeights", "locate", "read_config"]
