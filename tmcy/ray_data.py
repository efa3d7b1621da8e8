"""Batch inference over a Ray Data dataset, with an engine in each actor. It needs the `cluster` extra."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from tmcy.core import checks
from tmcy.core.engine_config import TurbomindEngineConfig, parse_engine_config
from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline import pipeline

# Each new column: the attribute of Response that it holds, and its type, so that all blocks have one schema.
COLUMNS = {
    "choice": ("choice", pa.int32()),
    "generated_text": ("text", pa.string()),
    "finish_reason": ("finish_reason", pa.string()),
    "error": ("error_message", pa.string()),
    "prompt_tokens": ("input_token_len", pa.int32()),
    "generated_tokens": ("generate_token_len", pa.int32()),
}


def generate(
    dataset: Dataset,
    model: str | os.PathLike[str],
    backend_config: TurbomindEngineConfig | Mapping[str, Any] | str | None = None,
    gen_config: GenerationConfig | None = None,
    *,
    column: str = "prompt",
    actors: int | None = None,
    batch_size: int = 1024,
    do_preprocess: bool = True,
    **pipeline_options: Any,
) -> Dataset:
    """`dataset` with `COLUMNS` added, and each row `n` times. Like any Ray transformation, it is lazy.

    A row whose prompt cannot be served gets `finish_reason` "error", and the others go on.

    Args:
        model: A hub id, or a directory that every node has.
        column: Holds text, messages or token ids.
        actors: Engines, each on `tp * dp` GPUs of one node. None fills the cluster's GPUs, or is 1 on the CPU.
        pipeline_options: For `pipeline()`, such as `chat_template_config`.
    """
    config = parse_engine_config(backend_config)
    if config.nnodes != 1 or config.devices is not None:
        raise ValueError("Ray places the actors and picks their GPUs, so leave nnodes and devices out")
    in_cluster = int(ray.cluster_resources().get("GPU", 0))
    on_gpu = config.device == "cuda" or (config.device == "auto" and in_cluster > 0)
    gpus = config.local_ranks if on_gpu else 0
    size = (max(1, in_cluster // gpus) if on_gpu else 1) if actors is None else checks.integer("actors", actors, 1)
    # An actor that was given a GPU must fail if it cannot use it, and not crawl along on the CPU.
    opening = {"model_path": model, "backend_config": replace(config, device="cuda") if on_gpu else config}
    return dataset.map_batches(
        _Actor,
        fn_constructor_args=(opening | pipeline_options,),
        fn_args=(column, (gen_config or GenerationConfig()).snapshot(), do_preprocess),
        batch_format="pyarrow",
        batch_size=checks.integer("batch_size", batch_size, 1),
        # Two batches at once: the second fills the engine while the last answers of the first trail off.
        compute=ActorPoolStrategy(size=size, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True),
        num_gpus=gpus,
    )


class _Actor:
    def __init__(self, options: dict[str, Any]) -> None:
        self._pipe = pipeline(**options)

    def __call__(self, table: pa.Table, column: str, config: GenerationConfig, do_preprocess: bool) -> pa.Table:
        if column not in table.column_names:
            raise ValueError(f"the dataset has no column {column!r}, only {', '.join(table.column_names)}")
        if taken := [name for name in COLUMNS if name in table.column_names]:
            raise ValueError(f"the dataset already has a column {taken[0]!r}; rename it")
        # As an iterator, so that a column of bare numbers or dicts is never taken for one prompt.
        responses = self._pipe(iter(table[column].to_pylist()), config, do_preprocess)
        if (failure := self._pipe.engine.failure) is not None:
            raise RuntimeError(f"the engine failed: {failure}") from failure  # no fault of these rows'
        result = table.take(pa.array([response.index for response in responses], pa.int64()))
        for name, (attribute, kind) in COLUMNS.items():
            result = result.append_column(name, pa.array([getattr(each, attribute) for each in responses], kind))
        return result
