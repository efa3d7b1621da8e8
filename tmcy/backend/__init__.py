"""Backends: one interface, on CUDA and on NumPy."""
