"""The NumPy backend: the kernels' oracle, and the engine's home where there is no GPU."""
