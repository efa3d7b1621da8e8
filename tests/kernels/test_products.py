import numpy as np
import pytest

from tmcy.backend.model_ops import Activation, AddResidual, Gate, Gated, Linear, Norm, Normed, NormedSum, Store

pytestmark = pytest.mark.gpu

# Both sides of every tile's edge, and of the hand-over to cuBLASLt.
TOKENS = [1, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 160, 161, 192, 193, 224, 225, 256, 257]
SILU = Activation.SILU


def linear(rig, outputs, depth, *, bias=False):
    return Linear(rig.normal(outputs, depth, std=depth**-0.5), rig.normal(outputs) if bias else None)


def norm(rig, width):
    return Norm(rig.normal(width, mean=1, std=0.2), 1e-5)


@pytest.mark.parametrize(("outputs", "depth", "bias"), [(64, 64, False), (200, 576, True), (320, 4160, False)])
def test_projection(rig, outputs, depth, bias):
    x, weights = rig.normal(max(TOKENS), depth), linear(rig, outputs, depth, bias=bias)

    def run(side):
        ops, inputs, w = side.model_ops(max_tokens=len(x)), side.put(x), side.put(weights)
        outs = [side.nans(tokens + 1, outputs) for tokens in TOKENS]
        for out in outs:
            ops.project(inputs[: len(out) - 1], w, Store(out[:-1]))
        return [side.get(out) for out in outs]

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got[:-1], want[:-1], slack=0.1)
        assert np.isnan(got[-1]).all(), "wrote past the last token"


@pytest.mark.parametrize(("vocab", "bias"), [(1003, False), (20001, False), (32, True), (61, True)])
def test_logits_are_float32_for_any_vocabulary_or_router(rig, vocab, bias):
    x, head = rig.normal(260, 128), linear(rig, vocab, 128, bias=bias)

    def run(side):
        ops, inputs, w = side.model_ops((vocab, 128), max_tokens=len(x)), side.put(x), side.put(head)
        outs = [side.nans(tokens, -(-vocab // 8) * 8, dtype=np.float32) for tokens in (1, 40, 130, 260)]
        for out in outs:
            ops.project(inputs[: len(out)], w, Store(out))
        return np.concatenate([side.get(out)[:, :vocab] for out in outs])

    np.testing.assert_allclose(*rig.both(run), rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("experts", "hidden", "centred"), [(1, 64, False), (61, 2816, True), (128, 8256, False)])
def test_a_routers_logits_of_a_few_normed_tokens(rig, experts, hidden, centred):
    x, router = rig.normal(4, hidden, std=30), linear(rig, experts, hidden, bias=centred)
    gamma = Norm(rig.normal(hidden, mean=1 - centred, std=0.2), 1e-5, centred)
    x[1] /= 8

    def run(side):
        ops, w, held = side.model_ops(hidden=hidden, max_tokens=4), side.put(router), side.put(gamma)
        outs = [side.nans(tokens + 1, experts // 8 * 8 + 8, dtype=np.float32) for tokens in (1, 4)]
        for out in outs:
            ops.project(Normed(side.put(x[: len(out) - 1]), held), w, Store(out[:-1]))
        return np.concatenate([side.get(out) for out in outs])

    np.testing.assert_allclose(*rig.both(run), rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation"),
    [
        (64, 64, SILU),
        (576, 1600, SILU),
        (2112, 192, SILU),
        (128, 192, Activation.GELU_TANH),
        (128, 64, Activation.CLAMPED_SWIGLU),
    ],
)
def test_residual_norm_and_gate_in_a_chain(rig, hidden, intermediate, activation):
    context, residual = rig.normal(max(TOKENS), 1024), rig.normal(max(TOKENS), hidden, std=30)
    context[-1] = np.nan  # a padding row, which must reach no other
    output, gate_up = linear(rig, hidden, 1024, bias=True), linear(rig, 2 * intermediate, hidden, bias=True)
    qkv, ffn_norm = linear(rig, 192, hidden), norm(rig, hidden)

    def run(side):
        ops = side.model_ops((64, intermediate), (64, hidden), hidden=hidden, max_tokens=len(context))
        inputs, w_output, w_gate_up, w_qkv, gamma = map(side.put, (context, output, gate_up, qkv, ffn_norm))
        copy, results = side.identity(intermediate), []
        for tokens in TOKENS:
            x, again = side.put(residual[-tokens:]), side.put(residual[-tokens:])
            gated, projected = side.nans(tokens, intermediate), side.nans(tokens, 192)
            normed = ops.project(inputs[-tokens:], w_output, AddResidual(x, gamma))
            value = ops.project(normed, w_gate_up, Gate(activation, side.nans(tokens, 2 * intermediate)))
            ops.project(value, copy, Store(gated))
            ops.project(ops.project(inputs[-tokens:], w_output, AddResidual(again, gamma)), w_qkv, Store(projected))
            results.append([side.get(array)[:-1] for array in (x, gated, projected)])
        return results

    for got, want in zip(*rig.both(run), strict=True):
        for got_one, want_one, slack in zip(got, want, (4, 32, 4), strict=True):
            rig.assert_close(got_one, want_one, slack=slack)


@pytest.mark.parametrize(
    ("post_norm", "centred", "scale"), [(True, True, 1.0), (True, False, 0.5), (False, False, 0.22), (False, True, 1.0)]
)
def test_a_branch_is_normed_and_scaled_before_it_joins_the_stream(rig, post_norm, centred, scale):
    hidden, counts = 576, (1, 33, 256, 259)
    context, residual = rig.normal(max(counts), 128, std=3), rig.normal(max(counts), hidden)
    output = linear(rig, hidden, 128, bias=True)
    norms = [Norm(rig.normal(hidden, mean=1 - centred, std=0.2), 1e-5, centred) for _ in range(2)]

    def run(side):
        ops, copy, results = side.model_ops(hidden=hidden, max_tokens=len(context)), side.identity(hidden), []
        inputs, w, after, following = map(side.put, (context, output, *norms))
        for tokens in counts:
            stream, normed = side.put(residual[:tokens]), side.nans(tokens, hidden)
            value = ops.project(inputs[:tokens], w, AddResidual(stream, following, after if post_norm else None, scale))
            ops.project(value, copy, Store(normed))
            results += [side.get(stream), side.get(normed)]
        return results

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got, want, slack=8)


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 2816), (300, 576)])
def test_two_normed_branches_join_the_stream_together(rig, tokens, hidden):
    arrays, norms = [rig.normal(tokens, hidden, std=std) for std in (1, 30, 0.1)], [norm(rig, hidden) for _ in range(3)]

    def run(side):
        (stream, *branches), (after, *own) = map(side.put, arrays), map(side.put, norms)
        y = NormedSum(*map(Normed, branches, own))
        return side.get(side.model_ops(hidden=hidden).add_residual(y, AddResidual(stream, post_norm=after)))

    rig.assert_close(*rig.both(run), slack=8)


def test_a_gate_may_take_its_ups_from_elsewhere_and_the_stream_may_be_scaled(rig):
    gates, ups, residual, weights = (
        rig.normal(9, 64, std=5),
        rig.normal(9, 192, std=5),
        rig.normal(9, 64),
        linear(rig, 64, 64),
    )

    def run(side):
        value = Gated(side.put(gates), Activation.CLAMPED_SWIGLU, side.put(ups), 128)
        epilogue = AddResidual(side.put(residual), stream_scale=side.put(np.float32([0.0625])))
        return side.get(side.model_ops(max_tokens=9).project(value, side.put(weights), epilogue))

    rig.assert_close(*rig.both(run), slack=4)


def test_a_normed_value_outlives_the_ops_that_come_between(rig):
    x, other, weights, gamma = rig.normal(5, 128), rig.normal(5, 128), linear(rig, 128, 128), norm(rig, 128)

    def run(side):
        ops, w, next_norm = side.model_ops(hidden=128, max_tokens=5), side.put(weights), side.put(gamma)
        value = ops.project(side.put(x), w, AddResidual(side.put(x), next_norm))
        ops.project(Normed(side.put(other), next_norm), w, Store(side.nans(5, 128)))
        return side.get(ops.project(value, w, Store(side.nans(5, 128))))

    rig.assert_close(*rig.both(run), slack=4)


@pytest.mark.parametrize(("size", "weight"), [(8000, 16), (0.002, 2**-9)])
def test_the_norm_neither_overflows_nor_underflows(rig, size, weight):
    x, zeros = rig.normal(3, 128, std=size), np.zeros((3, 128), np.float32)
    weights, gamma = linear(rig, 128, 128), Norm(np.full(128, weight, np.float32), 1e-5)

    def run(side):
        ops, into, out = side.model_ops(hidden=128, max_tokens=3), side.put(x), side.nans(3, 128)
        w, next_norm = side.put(weights), side.put(gamma)
        ops.project(ops.project(side.put(zeros), w, AddResidual(into, next_norm)), w, Store(out))
        return side.get(out) / weight

    rig.assert_close(*rig.both(run), slack=4)


def test_graph_replays_give_the_same_bits(rig):
    side = rig.gpu
    ops, weights = side.model_ops(max_tokens=300), side.put(linear(rig, 256, 4096))
    x, few, many = side.put(rig.normal(300, 4096)), side.nans(5, 256), side.nans(300, 256)

    def work():
        ops.project(x[:5], weights, Store(few))
        ops.project(x, weights, Store(many))

    graph = side.device.capture(work)
    assert np.isnan(side.get(few)).all(), "capture ran the work"
    results = set()
    for _ in range(5):
        side.device.driver.replay(graph.ptr, side.device.current_stream().ptr)
        results.add(side.get(few).tobytes() + side.get(many).tobytes())
    assert len(results) == 1
    rig.assert_close(side.get(few), side.get(many)[:5], slack=0.1)


def test_strided_or_mistyped_arrays_are_refused(rig):
    side = rig.gpu
    ops, weights, out = side.model_ops(max_tokens=2), side.put(linear(rig, 64, 64)), side.nans(2, 64)
    with pytest.raises(TypeError, match="contiguous"):
        ops.project(side.nans(2, 128)[:, ::2], weights, Store(out))
    with pytest.raises(TypeError, match="float64"):
        ops.project(side.nans(2, 64, dtype=np.float64), weights, Store(out))
    with pytest.raises(TypeError, match="x must be contiguous"):
        ops.normalize(side.nans(2, 128)[:, ::2], side.put(norm(rig, 64)), out=out)


@pytest.mark.parametrize(("hidden", "inputs", "named"), [(100, 64, "hidden_size"), (64, 200, "intermediate_size")])
def test_shapes_without_kernels_are_refused_by_name(untyped_rig, hidden, inputs, named):
    with pytest.raises(ValueError, match=named):
        untyped_rig.gpu.model_ops((64, inputs), hidden=hidden)
