"""Decoder-only language models, written once for both backends.

A family (`families/`) turns config.json into a `ModelSpec`. Each kind of layer in the spec (`layers/`) declares
its tensors to a `WeightBuilder`, and gets back the block that `Transformer` runs.
"""
