"""From logits to tokens: processing, grammar masks, sampling and stopping, all on the device."""

from tmcy.generation.generation import Generation
from tmcy.generation.standalone import GenerationRequest

__all__ = ["Generation", "GenerationRequest"]
