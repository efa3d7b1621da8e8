"""One rank's weights: which pieces of a checkpoint's tensors they are made of, and how they are filled."""
