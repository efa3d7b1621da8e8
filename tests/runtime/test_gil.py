"""Which calls to the device keep the GIL."""

import ctypes
from types import SimpleNamespace

import pytest

from tmcy.runtime.cuda_driver import CudaError, count_communicators
from tmcy.runtime.launch import MatmulLaunch


def test_a_launch_lets_go_of_the_gil_only_while_a_communicator_is_open():
    """PyGILState_Check stands in for cuBLASLt, so the call's status is 1 if it has the GIL."""
    sizes = dict.fromkeys(("handle", "operation", "weights", "inputs", "out", "workspace", "workspace_bytes"), 0)
    function = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    launch = MatmulLaunch(SimpleNamespace(function=function, algorithm=b"", **sizes), 0, 0, 0, 0)
    count_communicators(+1)
    try:
        launch.submit(0)
    finally:
        count_communicators(-1)
    with pytest.raises(CudaError, match="status 1"):
        launch.submit(0)
