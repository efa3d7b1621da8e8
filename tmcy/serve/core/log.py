"""What an operator reads: a summary at the start, a periodic line while there is work, and each refusal."""

from __future__ import annotations

import asyncio
import logging
import time

from starlette.types import Scope

from tmcy.serve.core.admission import Admission
from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.metrics import Metrics
from tmcy.serve.settings import STATUS_LOGGER
from tmcy.text.parsing import ChatFormat
from tmcy.turbomind import TurboMind

logger = logging.getLogger("tmcy.serve")
status_logger = logging.getLogger(STATUS_LOGGER)

_FIGURES = ("prompt_tokens", "prefix_hit_tokens", "generated_tokens", "active_seqs", "active_blocks", "total_blocks")


class OperatorLog:
    """`interval` is the seconds between two periodic lines, and 0 means none."""

    def __init__(self, metrics: Metrics, admission: Admission, interval: float) -> None:
        self._metrics = metrics
        self._admission = admission
        self._interval = interval
        self._watching = False
        self._said: set[str] = set()

    def once(self, warning: str) -> None:
        """For what every request of some client would repeat."""
        if warning not in self._said:
            self._said.add(warning)
            logger.warning(warning)

    def refused(self, scope: Scope, error: ApiError) -> None:
        """Counts a refusal, and logs it. The whole message, which may quote a prompt, is logged only from INFO."""
        self._metrics.refused(error.status, error.code)
        reason = error.message if logger.isEnabledFor(logging.INFO) else error.reason
        line = f"{scope['method']} {scope['path'][:100]}: {error.status} {error.code}: {reason}"
        logger.warning("refused %s", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))

    def watch(self) -> None:
        """Starts the periodic line, which stops by itself when the queue is empty. Call it on the event loop."""
        if self._interval and not self._watching:
            self._watching = True
            self._schedule(self._metrics.schedule(*_FIGURES))

    def _schedule(self, figures: dict[str, int]) -> None:
        asyncio.get_running_loop().call_later(self._interval, self._report, figures, time.monotonic())

    def _report(self, before: dict[str, int], start: float) -> None:
        now, seconds, owed = self._metrics.schedule(*_FIGURES), time.monotonic() - start, self._admission.answers
        if now:
            prompt, hits, generated = (now[name] - before[name] for name in _FIGURES[:3])
            status_logger.info(
                f"{prompt / seconds:.0f} prompt tokens/s ({hits / max(prompt, 1):.0%} cached), "
                f"{generated / seconds:.1f} generated tokens/s, "
                f"{now['active_seqs']} running, {max(0, owed - now['active_seqs'])} waiting, "
                f"KV cache {now['active_blocks'] / max(now['total_blocks'], 1):.0%} in use"
            )
        else:
            status_logger.info(f"{owed} running or waiting")
        self._watching = owed > 0
        if self._watching:
            self._schedule(now)


def log_summary(engine: TurboMind, chat_format: ChatFormat) -> None:
    config, ranks = engine.config, range(engine.config.local_ranks)
    usage = [engine.memory_usage(rank) for rank in ranks]
    memory = ", ".join(f"{part} {sum(each[part] for each in usage) / 2**30:.2f} GiB" for part in usage[0])
    cache = f"{engine.session_len:,} tokens in a sequence, {config.max_batch_size} sequences at once"
    if config.enable_metrics:
        replicas = [engine.get_schedule_metrics(index) for index in config.local_leaders]
        blocks = sum(replica.total_blocks for replica in replicas if replica)
        cache = f"{blocks * config.cache_block_seq_len:,} tokens; at most {cache}"
    reasoning = chat_format.reasoning_parser or "none"
    if chat_format.reasoning_parser and not chat_format.splits_reasoning:
        reasoning += " (Chat Completions keeps it in content; see --reasoning-parser)"
    status_logger.info(f"model: {engine.model_dir}, on {engine.device.name}, tp {config.tp}, dp {config.dp}")
    status_logger.info(f"memory: {memory}")
    status_logger.info(f"cache: {cache}")
    status_logger.info(f"parsers: tool calls {chat_format.tool_call_parser or 'none'}, reasoning {reasoning}")
