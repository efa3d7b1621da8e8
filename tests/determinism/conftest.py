from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.kernels.rig import Rig
from tmcy.backend.reference.invariant import InvariantReferenceDevice


@cache
def open_path(path):
    if path == "cpu":
        return InvariantReferenceDevice()
    from tmcy.backend.gpu.invariant.device import InvariantCudaDevice

    return InvariantCudaDevice(portable=path == "portable")


@pytest.fixture(params=["cpu", *(pytest.param(path, marks=pytest.mark.gpu) for path in ("native", "portable"))])
def make_rig(request):
    """Gives a `Rig` for a dtype. Its `gpu` side is batch-invariant, and its reference is the ordinary one."""
    device, rigs = open_path(request.param), []

    def make(dtype="bf16"):
        rigs.append(Rig(device, np.dtype(ml_dtypes.bfloat16 if dtype == "bf16" else np.float16)))
        return rigs[-1]

    with device.activate():
        yield make
        for rig in rigs:
            rig.gpu.arena.close()
