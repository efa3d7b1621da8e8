"""The flags that the subcommands share, and the configs that they stand for."""

from __future__ import annotations

import argparse
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from tmcy.core.engine_config import TurbomindEngineConfig, parse_engine_config
from tmcy.core.files import parse_json, read_json, read_settings
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.speculative_config import METHODS, parse_speculative_config
from tmcy.pipeline import Pipeline, pipeline
from tmcy.pipeline.api import LOG_LEVELS
from tmcy.text.chat_template import ChatTemplateConfig
from tmcy.text.pretrained import read_template

T = TypeVar("T")

_ENGINE_FLAGS: dict[str, tuple[type, str]] = {
    "device": (str, "auto, cuda or cpu"),
    "dtype": (str, "auto, float16 or bfloat16"),
    "quantization": (str, "fp8 or int4: convert a 16-bit checkpoint as it loads"),
    "quant_policy": (int, "the KV cache's bits: 8 or 4 (default: 16)"),
    "tp": (int, "GPUs that share one copy of the model"),
    "dp": (int, "copies of the model"),
    "nnodes": (int, "processes of an MPI job that share the GPUs"),
    "rank_timeout": (float, "seconds that one rank may keep the others waiting (default: 60)"),
    "session_len": (int, "the most tokens in one sequence (default: the model's limit)"),
    "max_batch_size": (int, "the most sequences that run at once"),
    "max_prefill_token_num": (int, "the most prompt tokens in one step (default: 8192)"),
    "cache_max_entry_count": (float, "the KV cache's share of free memory (default: 0.8), or its number of blocks"),
    "cache_max_bytes": (int, "an upper limit on the KV cache"),
    "rope_scaling_factor": (float, "stretch the context by dynamic NTK scaling"),
    "load_format": (str, "auto, or random for weights that are drawn, not read"),
    "revision": (str, "the branch, tag or commit of a model from the hub"),
    "download_dir": (str, "where models from the hub are kept"),
}

# LMDeploy has these. They are read so that the config can accept its default, or say why it refuses another value.
_UNLISTED_ENGINE_FLAGS: dict[str, type] = {
    **dict.fromkeys(("cp", "ep", "node_rank", "cache_block_seq_len"), int),
    **dict.fromkeys(("num_tokens_per_iter", "max_prefill_iters"), int),
    **dict.fromkeys(("model_format", "communicator", "dist_init_addr"), str),
}

_VLLM_SPELLINGS = {
    "tp": ("--tensor-parallel-size", "-tp"),
    "dp": ("--data-parallel-size", "-dp"),
    "session_len": ("--max-model-len",),
    "max_batch_size": ("--max-num-seqs",),
    "max_prefill_token_num": ("--max-num-batched-tokens",),
    "cache_max_entry_count": ("--gpu-memory-utilization",),
    "cache_max_bytes": ("--kv-cache-memory-bytes",),
}

_SPECULATIVE_FLAGS = {
    "speculative_algorithm": "method",
    "speculative_draft_model": "model",
    "speculative_num_draft_tokens": "num_speculative_tokens",
    "speculative_dflash_block_size": "dflash_block_size",
}

_SAMPLING_FLAGS: dict[str, tuple[type, str]] = {
    "temperature": (float, "default when sampling: 0.8"),
    "top_k": (int, "default when sampling: 50; 0 keeps every token"),
    "top_p": (float, "keep the likeliest tokens that have this much probability together"),
    "min_p": (float, "drop tokens less likely than this share of the likeliest"),
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a directory, or a model id on the Hugging Face hub")
    group = parser.add_argument_group("model and engine")
    group.add_argument("--config", metavar="FILE", help="TurbomindEngineConfig's fields as JSON; flags override it")
    _add_flags(group, _ENGINE_FLAGS)
    _add_flags(group, {name: (kind, argparse.SUPPRESS) for name, kind in _UNLISTED_ENGINE_FLAGS.items()})
    group.add_argument("--devices", type=_indices, metavar="0,1", help="a GPU for each rank of this node")
    group.add_argument("--hf-overrides", metavar="JSON", help="values that replace those of config.json")
    group.add_argument(
        "--adapters", "--lora-modules", nargs="+", action="extend", metavar="NAME=PATH", help="LoRA adapters to load"
    )
    group.add_argument("--enable-lora", action="store_true", help=argparse.SUPPRESS)
    group.add_argument("--speculative-algorithm", metavar="NAME", help=f"draft tokens by: {', '.join(METHODS)}")
    group.add_argument("--speculative-draft-model", metavar="MODEL", help="the drafter's directory or hub id")
    group.add_argument("--speculative-num-draft-tokens", type=int, metavar="N", help="the most drafts a step")
    group.add_argument("--speculative-dflash-block-size", type=int, metavar="N", help="the same plus one, for DFlash")
    group.add_argument("--speculative-config", metavar="JSON", help="SpeculativeConfig's fields; flags override it")
    group.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="on by default")
    group.add_argument("--deterministic", action="store_true", default=None, help="the same logits in any batch")
    group.add_argument("--async", dest="async_", type=int, metavar="0|1", help="0 waits for each step before the next")
    group.add_argument("--disable-metrics", dest="enable_metrics", action="store_false", default=None)
    group.add_argument("--enable-metrics", action="store_true", default=None, help=argparse.SUPPRESS)
    group.add_argument("--backend", choices=["turbomind"], help=argparse.SUPPRESS)
    group.add_argument("--chat-template", metavar="FILE", help="a Jinja template, or ChatTemplateConfig as .json")
    group.add_argument("--system", metavar="TEXT", help="the system message of a conversation that has none")
    group.add_argument(
        "--sanitize-control-tokens", action="store_true", help="text in a message stays text, and cannot forge a turn"
    )
    group.add_argument("--trust-remote-code", action="store_true", help="run a tokenizer that comes as Python code")
    group.add_argument("--log-level", type=str.upper, choices=LOG_LEVELS, default="WARNING")


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation", "Greedy, unless a temperature, top-k, top-p or min-p is given.")
    group.add_argument("--gen-config", metavar="FILE", help="GenerationConfig's fields as JSON; flags override it")
    group.add_argument("--max-new-tokens", "--max-tokens", type=int, metavar="N", help="default: 512")
    _add_flags(group, _SAMPLING_FLAGS)
    group.add_argument("--repetition-penalty", type=float, metavar="X")
    group.add_argument("--seed", dest="random_seed", type=int, metavar="N")
    group.add_argument("--stop", dest="stop_words", action="append", metavar="TEXT", help="may be repeated")
    shape = group.add_mutually_exclusive_group()
    shape.add_argument("--json-schema", metavar="FILE", help="answer with JSON that follows this schema")
    shape.add_argument("--regex", metavar="PATTERN", help="answer with text that matches")


@contextmanager
def model_opener(arguments: argparse.Namespace, *, one_reader: bool) -> Iterator[Callable[[], Pipeline]]:
    """Gives a function that returns the pipeline, loading it on the first call, so that quick checks can come first.

    The nodes of a job must load together, so with several it is loaded at once. A dummy node goes no
    further: it computes until its leader closes, and exits. `one_reader` refuses several leading nodes.
    """
    config, template = engine_config(arguments), chat_template_config(arguments)
    if one_reader and config.nnodes > 1 and config.dp > 1:
        raise ValueError("with --dp over several nodes, each would answer the same input; use serve, or Ray")
    with ExitStack() as stack:

        @cache
        def opened() -> Pipeline:
            trusted = arguments.trust_remote_code
            return stack.enter_context(
                pipeline(arguments.model, config, template, trust_remote_code=trusted, **parsers(arguments))
            )

        if config.nnodes == 1 or not opened().engine.is_dummy_node():
            yield opened
            return
        for number in (signal.SIGINT, signal.SIGTERM):  # the launcher tells every node, and the leader decides
            signal.signal(number, signal.SIG_IGN)
        opened().engine.join()
    raise SystemExit(0)


def parsers(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, "tool_call_parser", "reasoning_parser")


def generation_config(arguments: argparse.Namespace) -> GenerationConfig:
    flags = _given(
        arguments, *_SAMPLING_FLAGS, "max_new_tokens", "repetition_penalty", "random_seed", "stop_words", "n"
    )
    if arguments.json_schema is not None:
        flags["response_format"] = {"type": "json_schema", "json_schema": {"schema": read_json(arguments.json_schema)}}
    if arguments.regex is not None:
        flags["response_format"] = {"type": "regex", "regex": arguments.regex}
    from_file = _from_file(arguments.gen_config, lambda values: overridden(GenerationConfig(), values))
    return overridden(from_file, flags)


def overridden(config: GenerationConfig, changes: dict[str, Any]) -> GenerationConfig:
    """`config` with `changes`. Giving a sampling setting turns sampling on, unless `do_sample` is given too."""
    implied = {"do_sample": True} if changes.keys() & _SAMPLING_FLAGS.keys() else {}
    return GenerationConfig.from_dict(vars(config) | implied | changes)


def chat_template_config(arguments: argparse.Namespace) -> ChatTemplateConfig:
    path = arguments.chat_template
    if path is None:
        config = ChatTemplateConfig()
    elif path.lower().endswith(".json"):
        config = ChatTemplateConfig.from_json(path)
    else:
        config = ChatTemplateConfig(jinja=read_template(path))
    if arguments.sanitize_control_tokens:
        config = replace(config, sanitize_control_tokens=True)
    return config if arguments.system is None else replace(config, meta_instruction=arguments.system)


def engine_config(arguments: argparse.Namespace) -> TurbomindEngineConfig:
    flags = _given(
        arguments,
        *_ENGINE_FLAGS,
        *_UNLISTED_ENGINE_FLAGS,
        "devices",
        "enable_prefix_caching",
        "deterministic",
        "async_",
        "enable_metrics",
    )
    if arguments.hf_overrides is not None:
        flags["hf_overrides"] = parse_json(arguments.hf_overrides, "--hf-overrides")
    if adapters := getattr(arguments, "adapters", None):
        flags["adapters"] = _adapters(adapters)
    config = _from_file(arguments.config, parse_engine_config)
    return replace(config, **flags, speculative_config=_speculative_config(arguments, config))


def first_adapter(arguments: argparse.Namespace) -> str | None:
    """The adapter of a command's prompts, unless they name their own."""
    return next(iter(engine_config(arguments).adapters or ()), None)


def _adapters(entries: list[str]) -> dict[str, str]:
    """As in LMDeploy, a single path needs no name."""
    if len(entries) == 1 and "=" not in entries[0]:
        return {"default": entries[0]}
    adapters: dict[str, str] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if not name or not path or name in adapters:
            raise ValueError(f"--adapters takes NAME=PATH, with each name once, not {entry!r}")
        adapters[name] = path
    return adapters


def _speculative_config(arguments: argparse.Namespace, config: TurbomindEngineConfig) -> dict[str, Any] | None:
    values = vars(config.speculation) if config.speculation else {}
    if (text := getattr(arguments, "speculative_config", None)) is not None:
        values = vars(parse_speculative_config(parse_json(text, "--speculative-config")))
    flags = {_SPECULATIVE_FLAGS[name]: value for name, value in _given(arguments, *_SPECULATIVE_FLAGS).items()}
    if flags and "method" not in values | flags:
        raise ValueError("the --speculative flags need --speculative-algorithm")
    if "num_speculative_tokens" in flags:  # a block size from the JSON would replace it
        values = values | {"dflash_block_size": None}
    return values | flags or None


def _from_file(path: str | None, build: Callable[[dict[str, Any]], T]) -> T:
    return build({}) if path is None else read_settings(path, build)


def _add_flags(group: argparse._ArgumentGroup, flags: dict[str, tuple[type, str]]) -> None:
    for name, (kind, meaning) in flags.items():
        placeholder = {int: "N", float: "X", str: "NAME"}[kind]
        spellings = ("--" + name.replace("_", "-"), *_VLLM_SPELLINGS.get(name, ()))
        group.add_argument(*spellings, type=kind, metavar=placeholder, help=meaning)


def _indices(text: str) -> list[int]:
    try:
        return [int(index) for index in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers between commas, not {text!r}") from None


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
