"""Loads kernels through CuPy's RawModule, and queues them on the current stream or in a graph."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import ml_dtypes
import numpy as np

from tmcy.backend.gpu.arguments import ArgumentLayout, kernel_structs
from tmcy.backend.gpu.compiler import Target, Variant, compile_variant
from tmcy.runtime.launch import Graph, KernelLaunch, Launch


class _Recording(threading.local):
    launches: list[Launch] | None = None


class Launcher:
    """One GPU's kernels, and the sizes that their launches are shaped for."""

    def __init__(self, index: int, *, portable: bool) -> None:
        device = cupy.cuda.Device(index)
        self.target = Target(int(device.compute_capability), portable, os.environ.get("TMCY_DEPENDENT_LAUNCH") == "1")
        self.multiprocessors: int = device.attributes["MultiProcessorCount"]
        self.shared_bytes_per_block: int = device.attributes["MaxSharedMemoryPerBlockOptin"]
        self.shared_bytes_per_multiprocessor: int = device.attributes["MaxSharedMemoryPerMultiprocessor"]
        self._modules: dict[Variant, dict[str, Kernel]] = {}
        self._recording = _Recording()
        self._capture_stream = cupy.cuda.Stream(non_blocking=True)

    @property
    def loaded(self) -> list[Variant]:
        return list(self._modules)

    def load(self, variants: Iterable[Variant]) -> None:
        """Compile variants side by side and load them. Loading may wait for the GPU, so do it before serving."""
        missing = list(set(variants) - self._modules.keys())
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            paths = list(pool.map(lambda variant: compile_variant(variant, self.target), missing))
        for variant, path in zip(missing, paths, strict=True):
            module = cupy.RawModule(path=str(path))
            self._modules[variant] = {
                name: Kernel(self, variant, module.get_function(name)) for name in kernel_structs(variant.source)
            }

    def kernel(self, variant: Variant, name: str) -> Kernel:
        if variant not in self._modules:
            self.load([variant])
        return self._modules[variant][name]

    def enqueue(self, launch: Launch) -> None:
        if self._recording.launches is None:
            launch.submit(cupy.cuda.get_current_stream().ptr)
        else:
            self._recording.launches.append(launch)

    def capture(self, work: Callable[[], None]) -> Graph:
        launches: list[Launch] = []
        self._recording.launches = launches
        try:
            work()
        finally:
            self._recording.launches = None
        graph = Graph(launches, self._capture_stream.ptr)
        graph.upload(cupy.cuda.get_current_stream().ptr)
        return graph


class Kernel:
    """Call it with its grid, its threads per block, and its argument's fields by name."""

    def __init__(self, launcher: Launcher, variant: Variant, function: cupy.RawKernel) -> None:
        half = np.dtype(ml_dtypes.bfloat16 if dict(variant.macros)["BFLOAT16"] else np.float16)
        self._enqueue = launcher.enqueue
        self._overlaps = launcher.target.dependent_launch
        self._layout = ArgumentLayout(variant.source, function.name, half)
        self._function = function
        self._handle: int = function.kernel.ptr
        function.max_dynamic_shared_size_bytes = launcher.shared_bytes_per_block - function.shared_size_bytes
        # Kernels can share an SM only if they agree on how it divides L1 from shared memory.
        function.preferred_shared_memory_carveout = 100

    def __call__(
        self,
        grid: tuple[int, ...],
        threads: int,
        /,
        *,
        shared_bytes: int = 0,
        cluster: int = 1,
        overlap: bool = True,
        **fields: Any,
    ) -> None:
        """Without `overlap`, it starts only when all earlier work has ended. An empty grid does nothing."""
        if all(grid):
            argument = self._layout.pack(fields)
            self._enqueue(
                KernelLaunch(self._handle, argument, grid, threads, shared_bytes, cluster, overlap and self._overlaps)
            )
