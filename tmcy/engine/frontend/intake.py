"""From the arguments of `forward` to a queued request."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol

from tmcy.backend.interface import Device
from tmcy.core import checks
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.pooling_params import PoolingParams
from tmcy.core.request import OutputBuffers, RequestSpec, RequestState
from tmcy.core.sampling_params import pack_sampling_params
from tmcy.core.session_param import SessionParam
from tmcy.core.status import Refusal, Status
from tmcy.engine.frontend.adapters import AdapterRegistry
from tmcy.engine.frontend.gateway import Gateway
from tmcy.engine.frontend.inputs import CallerArrays
from tmcy.engine.frontend.output import RequestOutput
from tmcy.engine.frontend.preparer import Preparer
from tmcy.engine.frontend.prompt import Prompt
from tmcy.engine.frontend.sessions import Sessions
from tmcy.engine.frontend.submission import Mailbox, Submission
from tmcy.generation.guided_decoding import Grammars
from tmcy.models.config import ModelConfig
from tmcy.runtime.progress import Progress

logger = logging.getLogger(__name__)

_POOLING_ALONE = GenerationConfig(max_new_tokens=0)


class Replica(Protocol):
    """What the frontend needs of the engine that leads one copy of the model."""

    device: Device
    session_len: int

    def forget(self, salt: int) -> None: ...

    def catch_up(self) -> None: ...


class Arguments(NamedTuple):
    """Those of `ModelRequest.forward` that say what to compute, as the caller gave them."""

    inputs: tuple[object, object, object]  # the ids, the embeddings and their ranges
    config: GenerationConfig | None
    session: SessionParam | None
    adapter_name: str | None
    pooling: PoolingParams | None


class Intake:
    """Does on the caller's thread whatever can fail for one request, so that nothing can in a step.

    Two things would block the caller, and happen on other threads: waiting for the caller's stream, and
    compiling a grammar. Meanwhile the request holds its place in the queue, and others pass it.
    """

    def __init__(
        self,
        gateway: Gateway,
        replicas: Sequence[Replica],
        device: Device,
        model: ModelConfig,
        grammars: Grammars,
        config: TurbomindEngineConfig,
        adapters: AdapterRegistry,
    ) -> None:
        """`device` is the first rank's."""
        self.sessions = Sessions(
            share_prefixes=config.enable_prefix_caching, forget=lambda replica, salt: replicas[replica].forget(salt)
        )
        self._gateway, self._replicas, self._model, self._grammars = gateway, replicas, model, grammars
        self._devices = [replica.device for replica in replicas] or [device]
        self._gpus = list(config.devices or range(config.tp * len(replicas)))[:: config.tp]
        self._has_followers, self._session_len = config.tp > 1, config.session_len
        self._adapters, self._process = adapters, os.getpid()
        self._streams = []
        for each in self._devices:
            with each.activate():
                self._streams.append(each.stream())
        self._waiter = Preparer("tmcy-inputs")
        gateway.on_end = self._settle

    def submit(
        self, owner: object, arguments: Arguments, *, streaming: bool, callback: Callable[[], object] | None
    ) -> RequestOutput:
        checks.same_process(self._process, "forward")
        request = RequestState(Progress(next(self._gateway.tickets)))
        replica = self._route(arguments.session, arguments.inputs) if len(self._replicas) > 1 else 0
        submission = Submission(request, Mailbox(request), owner, callback, streaming, replica)
        output = RequestOutput(request, submission.mailbox, self._devices[replica], self._gateway.cancel)
        if streaming:
            request.progress.watch()
        try:
            self._gateway.check_open()
            preparations = self._build(submission, arguments)
            self._gateway.submit(submission, ready=not preparations)
            if preparations:
                self._continue(submission, preparations, None)
        except Exception as error:
            request.outputs = OutputBuffers()
            self._gateway.refuse(submission, _as_refusal(error))
        except BaseException as error:  # Ctrl-C, say: nobody gets the output, so nothing may stay behind
            submission.callback = None
            self._gateway.abandon(submission, _as_refusal(error))
            raise
        return output

    def cancel(self, ticket: int) -> None:
        self._gateway.cancel(ticket)

    def end_session(self, session_id: int) -> Status:
        checks.same_process(self._process, "end")
        status = self.sessions.end(session_id)
        for replica in self._replicas:
            replica.catch_up()
        return status

    def close(self) -> None:
        self._waiter.close(timeout=1.0)
        self.sessions.clear()

    def _route(self, session: object, inputs: Sequence[Any]) -> int:
        """A session's own replica. Otherwise the least loaded, of those on the inputs' GPU if they are on one."""
        if isinstance(session, SessionParam) and (home := self.sessions.home(session.id)) is not None:
            return home
        ids, embeddings, _ = inputs
        arrays = [ids, *embeddings] if isinstance(embeddings, (list, tuple)) else [ids, embeddings]
        gpus = {array.__dlpack_device__()[1] for array in arrays if self._devices[0].holds(array)}
        near = [replica for replica, gpu in enumerate(self._gpus) if gpu in gpus]
        return min(near or range(len(self._replicas)), key=self._gateway.load)

    def _build(self, submission: Submission, arguments: Arguments) -> list[Future[Any]]:
        """Fill in the request, and return the work that must still end before it can run."""
        inputs, config, session, adapter_name, pooling = arguments
        if not isinstance(pooling, PoolingParams | None):
            raise ValueError(f"pooling must be a PoolingParams, not {checks.show(pooling)}")
        if not isinstance(config, GenerationConfig | None):
            raise ValueError(f"gen_config must be a GenerationConfig, not {checks.show(config)}")
        if not isinstance(session, SessionParam | None):
            raise ValueError(f"session must be a SessionParam, not {checks.show(session)}")
        config = config.snapshot() if config else _POOLING_ALONE if pooling else GenerationConfig()
        self._check_head(config)
        if adapter_name is not None:
            submission.adapter = self._adapters.acquire(adapter_name)
        session = session and SessionParam(session.id, session.step, session.start, session.end)
        request, shape, engine = submission.request, self._model.shape, self._replicas[submission.replica]
        arrays = CallerArrays(engine.device, self._model)
        turn = arrays.read_prompt(*inputs)
        submission.session_id, submission.priority = session.id if session else None, config.priority
        prompt, salt = self.sessions.begin(session, turn, request, submission.replica, config.cache_salt)
        self._check_length(engine, prompt.length, turn.length, samples=config.max_new_tokens != 0)
        sampling = pack_sampling_params(
            config,
            prompt_length=prompt.length,
            session_len=engine.session_len,
            vocab=shape.vocab,
            eos_ids=self._model.eos_token_ids,
        )
        request.device_ids, request.embeddings = prompt.device_ids, prompt.embeddings
        request.outputs = arrays.make_outputs(
            config, pooling, prompt.length - turn.length, prompt.length, sampling.max_length
        )
        request.set_spec(
            RequestSpec(
                ticket=submission.ticket,
                prompt_ids=prompt.ids,
                cache_keys=prompt.keys,
                sampling=sampling,
                salt=salt._replace(variant=self._model.cache_variant(prompt.length), adapter=submission.adapter),
                priority=config.priority,
                embedding_ranges=tuple((span.start, span.end) for span in prompt.embeddings),
                output_ranges=request.outputs.ranges,
                recompute=self._model.recomputation(prompt.length),
            )
        )

        preparations = []
        if arrays.mark():
            preparations.append(self._waiter.submit(partial(self._wait_for, arrays, submission.replica, prompt)))
        if sampling.guided and config.response_format is not None:
            preparations.append(self._grammars.submit(config.response_format))
        return preparations

    def _continue(self, submission: Submission, remaining: Sequence[Future[Any]], done: Future[Any] | None) -> None:
        """Let a request run once all its preparations are done. The only one with a result gives the matcher."""
        try:
            if done and (matcher := done.result()) is not None:
                submission.request.matcher = matcher
        except BaseException as error:  # a panic in the grammar engine is no Exception
            self._gateway.withdraw(submission, _as_refusal(error))
            return
        if remaining:
            remaining[0].add_done_callback(partial(self._continue, submission, remaining[1:]))
        else:
            self._gateway.promote(submission)

    def _wait_for(self, arrays: CallerArrays, replica: int, prompt: Prompt) -> None:
        with self._devices[replica].activate(self._streams[replica]):
            arrays.wait()
            if self._has_followers and (ids := arrays.download_ids()) is not None:  # they get the ids from the host
                prompt.ids[-len(ids) :] = ids

    def _settle(self, submission: Submission) -> None:
        if submission.session_id is not None:
            self.sessions.settle(submission.session_id)
        if submission.adapter:
            self._adapters.release(submission.adapter)

    def _check_head(self, config: GenerationConfig) -> None:
        needs_logits = config.max_new_tokens != 0 or config.output_logits or config.prompt_alternatives is not None
        if needs_logits and not self._model.has_lm_head:
            raise ValueError(
                "this model has no LM head, so it gives no tokens and no logits; use embed, classify, rerank or "
                "get_reward_score, or ask for hidden states with max_new_tokens=0"
            )

    def _check_length(self, engine: Replica, length: int, new: int, *, samples: bool) -> None:
        limit = engine.session_len
        if length + samples <= limit:
            return
        what = f"the input has {length} tokens" + (f" ({length - new} from the session)" if length > new else "")
        why = f"session_len is {limit}"
        if limit != self._session_len:
            why = f"the KV cache holds only {limit} (see cache_max_entry_count)"
        raise Refusal(Status.TOO_LONG, f"{what}, and {why}" + (", which must leave room for a new one" * samples))


def _as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, MemoryError):
        hint = "ask for fewer output rows, or lower cache_max_entry_count"
        return Refusal(Status.OUT_OF_MEMORY, f"there is no room for the request's own arrays ({error}); {hint}")
    if isinstance(error, ValueError):
        return Refusal(Status.INVALID, str(error))
    if isinstance(error, Exception):
        logger.error("Preparing a request failed", exc_info=error)
    return Refusal(Status.FAIL, f"{type(error).__name__}: {error}")
