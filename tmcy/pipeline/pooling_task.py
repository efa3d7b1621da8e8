"""One way to turn each of many inputs into a vector: an embedding, a classifier's output or a relevance."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat
from typing import Any

import numpy as np

from tmcy.backend.layouts import Array
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.pooling_params import PoolingParams
from tmcy.core.status import Status
from tmcy.engine.frontend.output import RequestOutput
from tmcy.pipeline.prompts import one_prompt
from tmcy.text.chat_template import ChatTemplate
from tmcy.text.tokenizer import PromptTooLong, Tokenizer
from tmcy.turbomind import TurboMind

_BLOCK_ROWS = 64
_NO_NAMES = repeat(None)
_NEXT_LOGITS = GenerationConfig(max_new_tokens=1, output_logits="generation")


@dataclass
class PoolingTask:
    """`Pooler` makes these. An input goes through `encode`, `submit` and `read`; `outputs` does the first two in bulk.

    Attributes:
        write: from a text to the ids that the model should see, with its prompt or query.
        limit: the most ids.
        truncate: cut a longer input short, keeping the ids that `write` puts after every text.
        params: how the engine pools. If None, the result is the next token's logits for `answer_ids`.
        texts_only: ids and conversations are refused, since `write` would not see them.
        padding_id: it is dropped from the end of an input.
        activation: from the engine's result to the task's, on the host.
    """

    engine: TurboMind
    tokenizer: Tokenizer
    template: ChatTemplate
    write: Callable[[str], list[int]]
    limit: int
    truncate: bool
    adapter_name: str | None
    params: PoolingParams | None
    answer_ids: tuple[int, ...] = ()
    texts_only: bool = False
    padding_id: int | None = None
    activation: Callable[[np.ndarray], np.ndarray] = np.asarray

    @property
    def width(self) -> int:
        """Of an embedding."""
        return self.params and self.params.dimensions or self.engine.model_config.shape.hidden

    def encode(self, item: Any) -> list[int]:
        """The ids of a text or a conversation, or ids as they are. Raises ValueError, or its kind PromptTooLong."""
        ids, limit = one_prompt(item), None if self.truncate else self.limit
        is_text = isinstance(ids, str)
        if isinstance(ids, str):
            if limit:
                self.tokenizer.check_fits(ids, limit)
            ids = self.write(ids)
        elif self.texts_only:
            raise ValueError("with a query or a prompt, each input must be a string")
        elif ids and not isinstance(ids[0], int):
            ids = self.template.prompt_ids(ids, {"add_generation_prompt": False}, None, limit)
        if len(ids) > self.limit:
            if limit:
                raise PromptTooLong(f"the input has {len(ids)} tokens, and the limit is {limit}; truncate would cut it")
            ending = self._ending[-self.limit :] if is_text else []
            ids = ids[: self.limit - len(ending)] + ending
        while len(ids) > 1 and ids[-1] == self.padding_id:
            ids.pop()
        if not ids:
            raise ValueError("the input is empty")
        return ids

    def submit(self, ids: list[int], adapter_name: str | None = None) -> RequestOutput:
        config, name = None if self.params else _NEXT_LOGITS, adapter_name or self.adapter_name
        return self.engine.create_request().forward(ids, config, adapter_name=name, pooling=self.params)

    def read(self, output: RequestOutput) -> np.ndarray:
        """A finished request's result, as float32 on the host."""
        device, tensors = self.engine.device, output.tensors
        parts = [tensors["pooled"]] if self.params else [tensors["logits"][0, i : i + 1] for i in self.answer_ids]
        with device.activate():
            values = np.concatenate([device.to_host(part) for part in parts])
        return self.activation(values).astype(np.float32)

    def outputs(
        self, items: Iterable[Any], adapter_names: Iterable[str | None] = _NO_NAMES
    ) -> Generator[RequestOutput | ValueError, None, None]:
        """For each item in order, its finished request or why it is unfit. Items are drawn as the engine has room.

        `adapter_names` has, for each item, an adapter in place of the task's or None.
        Raises RuntimeError if the engine cannot serve. Leaving early cancels the requests that are under way.
        """
        config = self.engine.config
        window = 2 * len(config.local_leaders) * (config.max_batch_size or 1)
        pending: deque[RequestOutput | ValueError] = deque()
        try:
            for item, adapter_name in zip(items, adapter_names, strict=False):
                try:
                    pending.append(self.submit(self.encode(item), adapter_name))
                except ValueError as error:
                    pending.append(error)
                while pending and (len(pending) >= window or getattr(pending[0], "done", True)):
                    yield _first_result(pending)
            while pending:
                yield _first_result(pending)
        finally:
            for output in reversed(pending):
                if isinstance(output, RequestOutput):
                    output.cancel()

    def stack(self, outputs: Iterable[RequestOutput]) -> Array:
        """The embeddings of finished requests, as the rows of one array on the device.

        They are gathered in blocks as they come, which leaves little to do once the engine has finished.
        """
        rows, blocks = (output.tensors["pooled"].reshape(1, -1) for output in outputs), []
        while block := list(islice(rows, _BLOCK_ROWS)):
            blocks.append(self._join(block))
        return blocks[0] if len(blocks) == 1 else self._join(blocks)

    def _join(self, parts: list[Array]) -> Array:
        device, row = self.engine.device, 0
        with device.activate():
            joined = device.empty((sum(map(len, parts)), self.width), np.float32)
            for part in parts:
                device.copy(part, out=joined[row : (row := row + len(part))])
            device.to_host(joined[-1:, :1])  # the parts may be on other GPUs, whose allocators do not see these copies
        return joined

    @cached_property
    def _ending(self) -> list[int]:
        one, other = self.write("a"), self.write("7")
        common = next((i for i, (x, y) in enumerate(zip(one[::-1], other[::-1], strict=False)) if x != y), 0)
        return one[len(one) - common :]


def name_input(index: int, error: ValueError) -> ValueError:
    """The same error, saying which of a call's inputs it is about. A server's log cuts a message at a colon."""
    return type(error)(f"in input {index}, {error}")


def _first_result(pending: deque[RequestOutput | ValueError]) -> RequestOutput | ValueError:
    first = pending[0]
    status = first.wait() if isinstance(first, RequestOutput) else Status.FINISH
    pending.popleft()
    if isinstance(first, ValueError) or status is Status.FINISH:
        return first
    if status in (Status.INVALID, Status.TOO_LONG):
        return ValueError(first.error)
    raise RuntimeError(first.error or "the request was cancelled")
