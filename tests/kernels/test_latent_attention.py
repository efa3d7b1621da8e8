from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.paged import DRAFTS, EDGES, NanCache, plan_steps
from tmcy.backend.latent_attention import LatentParams, LatentShape
from tmcy.backend.quantized import Fp8, Int4

pytestmark = pytest.mark.gpu


def check(rig, sequences, shape, *, splits=1, query_tokens=1, format=None):
    """Runs the steps on a cache of NaN. The GPU rounds the latents, the queries among them, and their mixes."""
    plans, blocks = plan_steps(rig, sequences, splits=splits, query_tokens=query_tokens)
    query_dim, steps = shape.key_dim + shape.rotary_dim, []
    up = rig.normal(shape.heads * (shape.key_dim + shape.value_dim), shape.latent_dim, std=shape.latent_dim**-0.5)
    params = LatentParams(query_dim**-0.5, rig.normal(shape.latent_dim, mean=1, std=0.2), 1e-6, up)
    for counts in zip(*sequences, strict=True):
        angles = rig.rng.uniform(0, 7, (sum(counts) + 1, shape.rotary_dim // 2))
        queries, latents = rig.normal(len(angles), shape.heads * query_dim), rig.normal(len(angles), shape.cell_dim)
        latents[:, : shape.latent_dim] *= 4
        queries[-1] = latents[-1] = np.nan  # a padding token
        steps.append((queries, latents, np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)))

    def run(side):
        ops = side.device.attention_ops(shape, side.arena, max_rows=64, max_query_tokens=query_tokens)
        cache, own, outs = NanCache(side, shape, blocks), side.put(params), []
        if format:
            side.device.pack(own.up, out=(packed := side.device.quantized(format, up.shape, rig.dtype, side.arena)))
            own = replace(own, up=packed)
        for (queries, latents, rotary), plan in zip(steps, plans, strict=True):
            scratch, out = (side.nans(len(queries), shape.heads * width) for width in (shape.cell_dim, shape.value_dim))
            inputs = side.put(queries), side.put(latents), own, side.put_exact(rotary)
            ops.attend(*inputs, cache.blocks, side.put(plan), scratch=scratch, out=out)
            outs.append(side.get(out)[:-1])
        cache.assert_gaps_untouched()
        return outs

    for got, want in zip(*rig.both(run), strict=True):
        rig.assert_close(got, want, slack=6)


@pytest.mark.parametrize(
    ("heads", "key_dim", "value_dim", "adjacent_pairs", "splits"), [(20, 192, 256, True, 3), (3, 128, 128, False, 1)]
)
def test_prefill_and_decode_in_mixed_steps(rig, heads, key_dim, value_dim, adjacent_pairs, splits):
    check(rig, EDGES, LatentShape(rig.dtype, heads, 512, 64, key_dim, value_dim, adjacent_pairs), splits=splits)


@pytest.mark.parametrize(("heads", "splits"), [(5, 1), (20, 18)])
def test_several_tokens_a_row_with_shares_that_may_be_empty(fine_rig, heads, splits):
    check(fine_rig, DRAFTS, LatentShape(fine_rig.dtype, heads, 512, 64, 128, 128), splits=splits, query_tokens=8)


def test_more_heads_than_a_tile_has_rows(fine_rig):
    check(fine_rig, EDGES[:3], LatentShape(fine_rig.dtype, 72, 512, 64, 128, 128), splits=2)


@pytest.mark.parametrize("format", [Int4(64), Fp8()])
def test_a_quantised_up_projection(fine_rig, format):
    check(fine_rig, EDGES[:5], LatentShape(fine_rig.dtype, 4, 512, 64, 128, 128), format=format)


@pytest.mark.parametrize(
    ("sizes", "named"), [((256, 64, 128, 128), "kv_lora_rank"), ((512, 64, 128, 96), "v_head_dim")]
)
def test_shapes_without_kernels_are_refused_by_name(untyped_rig, sizes, named):
    side = untyped_rig.gpu
    with pytest.raises(ValueError, match=named):
        side.device.attention_ops(LatentShape(untyped_rig.dtype, 4, *sizes), side.arena, max_rows=1)
