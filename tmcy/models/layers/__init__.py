"""The kinds of layer, a file each.

A kind is a frozen spec, which holds sizes and module names, and a block. The spec's `build` declares the
tensors, this rank's share of them, the cache and the scratch memory. The block's `forward` launches the ops.
"""
