"""The tokenizer, where LMDeploy's programs import it from."""

from tmcy.text.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
