from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.kernels.rig import Rig


@cache
def open_gpu(portable):
    from tmcy.backend.gpu.device import CudaDevice

    return CudaDevice(portable=portable)


def make_rig(portable, dtype):
    gpu = open_gpu(portable)
    with gpu.activate():
        rig = Rig(gpu, np.dtype(dtype))
        yield rig
        rig.gpu.arena.close()


@pytest.fixture(params=["native-bf16", "native-fp16", "portable-bf16", "portable-fp16"])
def rig(request):
    """Each kernel path in each dtype. The portable path is the one that sm_80, sm_86 and sm_89 take."""
    path, dtype = request.param.split("-")
    yield from make_rig(path == "portable", ml_dtypes.bfloat16 if dtype == "bf16" else np.float16)


@pytest.fixture(params=["native", "portable"])
def untyped_rig(request):
    """For kernels that do not depend on the model's dtype."""
    yield from make_rig(request.param == "portable", ml_dtypes.bfloat16)


@pytest.fixture(params=["native", "portable"])
def fine_rig(request):
    """Both paths in float16 alone, whose finer rounding shows smaller mistakes."""
    yield from make_rig(request.param == "portable", np.float16)
