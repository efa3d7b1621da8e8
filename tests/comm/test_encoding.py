import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn

from tmcy.backend.layouts import SETTINGS
from tmcy.comm.encoding import Decoder, encode
from tmcy.core.status import Status

LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4) | st.binary(max_size=4)
)


def round_trip(value):
    text, buffers = encode(value)
    decoder = Decoder(text)
    for target, source in zip(decoder.buffers, buffers, strict=True):
        target[:] = source
    return decoder.value()


@given(
    st.recursive(
        LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner), max_leaves=8
    )
)
def test_plain_data_keeps_its_values_and_types(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("dtype", [bfloat16, float8_e4m3fn, np.float16, ">i4", bool, SETTINGS])
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::2, ::-1], np.s_[:0], np.s_[1, 2], np.s_[1, 2, ...]], ids=str)
def test_an_array_keeps_its_type_shape_and_bits(dtype, view):
    array = np.arange(12).reshape(3, 4).astype(dtype)[view]
    copy = round_trip(array)
    assert (type(copy), copy.dtype, copy.shape, copy.tobytes()) == (
        type(array),
        array.dtype,
        array.shape,
        array.tobytes(),
    )


@pytest.mark.parametrize("value", [{1}, Status.OK, np.array([None]), print])
def test_anything_else_is_refused_rather_than_changed(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        encode([value])
