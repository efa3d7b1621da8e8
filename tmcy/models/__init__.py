"""A decoder-only language model, written once for both backends."""
