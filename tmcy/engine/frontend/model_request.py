"""The handle through which requests are made."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tmcy.core.generation_config import GenerationConfig
from tmcy.core.pooling_params import PoolingParams
from tmcy.core.session_param import SessionParam
from tmcy.core.status import Status
from tmcy.engine.frontend.intake import Arguments, Intake
from tmcy.engine.frontend.output import RequestOutput


class ModelRequest:
    """Submits requests, and remembers the latest. It is cheap, and stays valid through sleep and updates."""

    def __init__(self, intake: Intake, owner: object, default_adapter: str | None = None) -> None:
        self._intake = intake
        self._owner = owner
        self._default_adapter = default_adapter
        self._ticket: int | None = None

    def forward(
        self,
        input_ids: Any,
        gen_config: GenerationConfig | None = None,
        *,
        session: SessionParam | None = None,
        input_embeddings: Any = None,
        input_embedding_ranges: Any = None,
        stream_output: bool = False,
        callback: Callable[[], object] | None = None,
        adapter_name: str | None = None,
        pooling: PoolingParams | None = None,
    ) -> RequestOutput:
        """Submit a request and return at once. One that cannot be served ends with an error status.

        The arguments are copied, device arrays in the order of the caller's current stream.

        Args:
            input_ids: a list of ids, or a one-dimensional integer array on the host or the device.
            input_embeddings: [rows, hidden], or a list with such an array for each range.
            input_embedding_ranges: the half-open, ascending ranges of `input_ids` that those rows replace.
            stream_output: call back on new tokens too, and not only at the end.
            callback: takes no arguments. It runs on a thread of the Gateway's, perhaps before this returns.
            adapter_name: a loaded LoRA adapter. The request keeps the version that the name has now.
            pooling: also pool the input into `tensors["pooled"]`. Without `gen_config`, nothing is generated.
        """
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be callable, not {type(callback).__name__}")
        if inspect.iscoroutinefunction(callback):
            raise TypeError("callback must be a plain function; from a coroutine, await or iterate the output")
        inputs = input_ids, input_embeddings, input_embedding_ranges
        adapter_name = self._default_adapter if adapter_name is None else adapter_name
        arguments = Arguments(inputs, gen_config, session, adapter_name, pooling)
        output = self._intake.submit(self._owner, arguments, streaming=bool(stream_output), callback=callback)
        if not output.done:
            self._ticket = output.ticket
        return output

    def cancel(self) -> None:
        """Cancel the latest request that was accepted, unless it has ended."""
        if self._ticket is not None:
            self._intake.cancel(self._ticket)

    def end(self, session_id: int) -> Status:
        """Forget an idle session. Returns OK, or INVALID if there is none, or CONFLICT if it is running."""
        return self._intake.end_session(SessionParam(session_id).id)
