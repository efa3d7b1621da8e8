"""Runs the same ops on the GPU and on the reference backend, for comparison element by element."""

from dataclasses import fields, is_dataclass, replace

import numpy as np

from tmcy.backend.model_ops import GemmShapes, Linear, MatrixShape
from tmcy.backend.reference.device import ReferenceDevice


class SeparateArena:
    """An allocation for each array, so that compute-sanitizer sees an access that strays from one."""

    def __init__(self):
        self.arrays = []

    def empty(self, shape, dtype):
        import cupy

        memory = cupy.cuda.Memory(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self.arrays.append(cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0)))
        return self.arrays[-1]

    def zeros(self, shape, dtype):
        array = self.empty(shape, dtype)
        array.data.memset(0, array.nbytes)
        return array

    def close(self):
        self.arrays.clear()


class Side:
    """One backend. `put` takes float32 for the model's dtype; `put_exact` keeps the dtype."""

    def __init__(self, device, dtype):
        self.device, self.arena = device, SeparateArena() if device.kind == "cuda" else device.arena()
        self.model_dtype, self.dtype = dtype, device.storage_dtype(dtype)

    def put_exact(self, values):
        array = self.arena.empty(values.shape, values.dtype)
        self.device.copy(values, out=array)
        return array

    def put(self, value):
        if is_dataclass(value):
            return replace(value, **{field.name: self.put(getattr(value, field.name)) for field in fields(value)})
        if not isinstance(value, np.ndarray):
            return value
        return self.put_exact(value.astype(self.dtype) if value.dtype == np.float32 else value)

    def nans(self, *shape, dtype=None):
        return self.put_exact(np.full(shape, np.nan, dtype or self.dtype))

    def identity(self, size):
        """A projection that gives an `Operand`'s value as it is."""
        return Linear(self.put(np.eye(size, dtype=np.float32)))

    def get(self, array):
        host = self.device.to_host(array)
        return host if host.dtype.kind in "iu" else host.astype(np.float32)

    def model_ops(self, *matrices, hidden=64, max_tokens=1, mixtures=()):
        """`matrices` are the fields of a `MatrixShape` each. They matter only where an op needs scratch memory."""
        matrices = frozenset(MatrixShape(*matrix) for matrix in matrices or [(hidden, hidden)])
        shapes = GemmShapes(self.model_dtype, hidden, 64, matrices, frozenset(mixtures))
        return self.device.model_ops(shapes, self.arena, max_tokens=max_tokens)


class Rig:
    def __init__(self, gpu, dtype):
        self.gpu, self.reference = Side(gpu, dtype), Side(ReferenceDevice(strict=False), dtype)
        self.dtype = dtype
        self.eps = 2.0**-11 if dtype == np.float16 else 2.0**-8  # the relative error of one rounding
        self.rng = np.random.default_rng(0)

    def normal(self, *shape, mean=0.0, std=1.0):
        """Draws that the model's dtype holds exactly."""
        values = self.rng.standard_normal(shape, np.float32) * np.float32(std) + np.float32(mean)
        return values.astype(self.dtype).astype(np.float32)

    def both(self, run):
        """What `run(side)` returns on the GPU, and on the reference."""
        return run(self.gpu), run(self.reference)

    def assert_close(self, got, want, *, slack):
        """Within two roundings of each value, plus `slack` roundings of 1 for what came before."""
        assert np.isfinite(want).all()
        np.testing.assert_allclose(got, want, rtol=2 * self.eps, atol=slack * self.eps, equal_nan=False)
