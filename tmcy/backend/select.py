"""Chooses a backend. CuPy is imported only if a GPU is to be used."""

from __future__ import annotations

import logging
from typing import Literal

from tmcy.backend.gpu import probe
from tmcy.backend.interface import Device
from tmcy.backend.reference.device import ReferenceDevice
from tmcy.backend.reference.invariant import InvariantReferenceDevice

logger = logging.getLogger(__name__)


def open_device(
    kind: Literal["auto", "cuda", "cpu"] = "auto", index: int | None = None, *, invariant: bool = False
) -> Device:
    """Open GPU `index` (by default the calling thread's), or the CPU.

    "auto" takes the CPU only where no GPU is usable, and says why. An `invariant` device has batch-invariant ops.
    """
    if kind not in ("auto", "cuda", "cpu"):
        raise ValueError(f"device must be 'auto', 'cuda' or 'cpu', not {kind!r}")
    open_cpu = InvariantReferenceDevice if invariant else ReferenceDevice
    if kind == "cpu":
        return open_cpu()
    obstacle = probe.why_unavailable(index)
    if obstacle is None:
        from tmcy.backend.gpu.device import CudaDevice
        from tmcy.backend.gpu.invariant.device import InvariantCudaDevice

        return InvariantCudaDevice(index) if invariant else CudaDevice(index)
    if kind == "cuda":
        raise RuntimeError(f"device='cuda' needs a usable GPU: {obstacle}")
    logger.warning("Running on the CPU (NumPy, slow), as no GPU is usable: %s", obstacle)
    return open_cpu()
