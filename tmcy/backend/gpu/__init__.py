"""The CUDA backend. Importing this package, `probe`, `compiler`, `arguments` or `variants` needs no CuPy."""
