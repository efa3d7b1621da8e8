"""From a request to a pooling task, and from its vectors to each route's JSON."""

from __future__ import annotations

import asyncio
import base64
import uuid
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import numpy as np

from tmcy.core.status import Status
from tmcy.engine.frontend.output import RequestOutput
from tmcy.pipeline import Response
from tmcy.pipeline.answer import ERROR_CODES
from tmcy.pipeline.pooling_task import PoolingTask, name_input
from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.exchange import Exchange
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import Json, encode_with_list
from tmcy.serve.pooling.schema import EmbeddingRequest, PoolingBody, RerankRequest


class PoolingWork:
    """Runs a task on each input. A response has the vector as its `last_hidden_state`."""

    def __init__(self, task: PoolingTask, inputs: list[list[int]]) -> None:
        self._task = task
        self._inputs = inputs
        self._outputs: list[RequestOutput] = []
        self._aborted = False

    async def async_responses(self) -> AsyncGenerator[Response, None]:
        try:
            await asyncio.to_thread(self._submit)
            for index, output in enumerate(self._outputs):
                if (status := await output) == Status.CANCEL:
                    raise ApiError(503, "the request was aborted", "aborted")
                if status != Status.FINISH:
                    code = ERROR_CODES.get(status, "internal_error")
                    raise ApiError.from_pipeline(code, str(name_input(index, ValueError(output.error))))
            for response in await asyncio.to_thread(self._read):
                yield response
        finally:
            self.abort()

    def abort(self) -> None:
        self._aborted = True
        for output in self._outputs[:]:
            if not output.done:
                output.cancel()

    def _submit(self) -> None:
        for ids in self._inputs:
            self._outputs.append(self._task.submit(ids))
            if self._aborted:  # perhaps by another thread, while this one was submitting
                self._outputs[-1].cancel()

    def _read(self) -> list[Response]:
        return [
            Response("", 0, len(ids), "stop", index=index, last_hidden_state=self._task.read(output))
            for index, (ids, output) in enumerate(zip(self._inputs, self._outputs, strict=True))
        ]


class PoolingExchange(Exchange):
    """A route says which task it runs, and what each input's entry in the reply is."""

    request: PoolingBody
    list_key = "data"

    def __init__(self, request: PoolingBody, service: Service) -> None:
        super().__init__(request, service)
        self.pooler, self.inputs = service.pipe.pooler, request.inputs()
        self.prompts = len(self.inputs)

    @abstractmethod
    def task(self, **options: Any) -> PoolingTask: ...

    @abstractmethod
    def entry(self, index: int, vector: np.ndarray) -> Json: ...

    def listed(self, finished: Sequence[Response]) -> Sequence[Response]:
        return finished

    def work(self) -> PoolingWork:
        task = self.task(truncate=self.request.truncate, adapter_name=self.adapter_name)
        encoded = []
        for index, each in enumerate(self.inputs):
            try:
                encoded.append(task.encode(each))
            except ValueError as error:
                raise name_input(index, error) from None
        return PoolingWork(task, encoded)

    def body(self, finished: Sequence[Response]) -> str:
        tokens = sum(response.input_token_len for response in finished)
        head = {
            "id": f"pool-{uuid.uuid4().hex}",
            "object": "list",
            "model": self.request.model or self.service.settings.model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        entries = (self.entry(each.index, each.last_hidden_state) for each in self.listed(finished))
        return encode_with_list(head, self.list_key, entries)


class EmbeddingExchange(PoolingExchange):
    request: EmbeddingRequest

    def task(self, **options: Any) -> PoolingTask:
        own = self.request.model_dump(include={"dimensions", "normalize", "pooling", "prompt_name"})
        return self.pooler.embedding(**own, **options)

    def entry(self, index: int, vector: np.ndarray) -> Json:
        as_text = self.request.encoding_format == "base64"
        embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_text else vector.tolist()
        return {"index": index, "object": "embedding", "embedding": embedding}


class RewardExchange(PoolingExchange):
    """A model with no score head gives its embedding."""

    def task(self, **options: Any) -> PoolingTask:
        return self.pooler.reward(**options) if self.pooler.labels else self.pooler.embedding(**options)

    def entry(self, index: int, vector: np.ndarray) -> Json:
        return {"index": index, "object": "pooling", "data": vector.item() if len(vector) == 1 else vector.tolist()}


class ClassifyExchange(PoolingExchange):
    def task(self, **options: Any) -> PoolingTask:
        return self.pooler.classification(**options)

    def entry(self, index: int, vector: np.ndarray) -> Json:
        label = self.pooler.labels[vector.argmax()]
        return {"index": index, "label": label, "probs": vector.tolist(), "num_classes": len(vector)}


class RerankExchange(PoolingExchange):
    request: RerankRequest
    list_key = "results"

    def task(self, **options: Any) -> PoolingTask:
        return self.pooler.ranking(self.request.query, instruction=self.request.instruction, **options)

    def listed(self, finished: Sequence[Response]) -> Sequence[Response]:
        return sorted(finished, key=lambda each: -each.last_hidden_state.item())[: self.request.top_n or None]

    def entry(self, index: int, vector: np.ndarray) -> Json:
        document = {"document": {"text": self.inputs[index]}} if self.request.return_documents else {}
        return {"index": index, "relevance_score": vector.item(), **document}
