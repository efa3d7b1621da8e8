"""Batch-invariant ops: a token's result has the same bits whatever else is in its step."""
