"""tmcy: an LLM inference engine."""
