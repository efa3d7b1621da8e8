"""What can be measured: an engine, a pipeline or a server, behind one interface."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from tmcy.benchmark.http_client import Server
from tmcy.benchmark.library_client import engine_sender, pipeline_sender
from tmcy.benchmark.load import Load, Request, Send, Trace, run_load
from tmcy.benchmark.workloads import Workload
from tmcy.pipeline import Pipeline
from tmcy.turbomind import TurboMind

# A server's tokenizer is unknown, so its prompts are made of words that are one token each in the usual vocabularies.
_WORDS = """the of and to in is that for it with as was on be at by this had not are but from or have an they which one
    you were her all she there would their we him been has when who will more no if out so said what up its about into
    than them can only other new some could time these two may then do first any my now such like our over man me"""


@dataclass(frozen=True)
class Endpoint:
    """Something that answers requests.

    Attributes:
        name: The device, or the URL.
        context: The longest sequence that it takes, if that is known.
        draw: Makes a workload's requests, with fresh prompts each time.
        forget: Empties its prefix cache, where that is possible.
    """

    name: str
    send: Send
    context: int | None
    draw: Callable[[Workload], list[Request]]
    forget: Callable[[], None]

    def run_workload(self, workload: Workload, load: Load) -> list[Trace]:
        self._warm_up(self.draw(workload.warm_up()))
        return run_load(self.send, self.draw(workload), load)

    def run_requests(self, requests: Sequence[Request], load: Load) -> list[Trace]:
        """For the user's own prompts. The warm-up does not use them, or they would be in the prefix cache."""
        warm_up = Workload([[16, 4]] * min(len(requests), load.concurrency or 64))
        settings = replace(requests[0].config, max_new_tokens=4, min_new_tokens=None)
        is_chat = requests[0].templated
        self._warm_up([replace(each, config=settings, templated=is_chat) for each in self.draw(warm_up)])
        self.forget()
        return run_load(self.send, requests, load)

    def _warm_up(self, requests: Sequence[Request]) -> None:
        traces = run_load(self.send, requests, Load())
        if all(trace.error for trace in traces):
            raise ValueError(f"every request of the warm-up failed: {traces[0].error}")


def engine_target(engine: TurboMind) -> Endpoint:
    def draw(workload: Workload) -> list[Request]:
        return list(map(Request, workload.prompts(np.random.default_rng(), engine.vocab_size), workload.configs()))

    return Endpoint(engine.device.name, engine_sender(engine), engine.session_len, draw, engine.reset_prefix_cache)


def pipeline_target(pipe: Pipeline) -> Endpoint:
    return replace(engine_target(pipe.engine), send=pipeline_sender(pipe))


@contextmanager
def server_target(server: Server, chat: bool) -> Iterator[Endpoint]:
    """With `chat`, synthetic prompts go to /chat/completions, and otherwise to /completions."""
    words = _WORDS.split()

    def draw(workload: Workload) -> list[Request]:
        prompts = workload.prompts(np.random.default_rng(), len(words))
        texts = (" ".join(map(words.__getitem__, prompt)) for prompt in prompts)
        return [Request(text, config, chat) for text, config in zip(texts, workload.configs(), strict=True)]

    with server.sender() as send:
        yield Endpoint(server.url, send, server.context_length(), draw, forget=lambda: None)
