"""From the arguments of `forward` to a queued request."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tmcy.backend.interface import Device
from tmcy.core import checks
from tmcy.core.engine_config import TurbomindEngineConfig
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.session_param import SessionParam
from tmcy.core.status import Refusal, Status
from tmcy.engine.frontend.gateway import Gateway
from tmcy.engine.frontend.inputs import CallerArrays
from tmcy.engine.frontend.ledger import Ledger
from tmcy.engine.frontend.output import RequestOutput
from tmcy.engine.frontend.preparer import Preparer
from tmcy.engine.frontend.prompt import Prompt
from tmcy.engine.frontend.request import Request, Work
from tmcy.engine.frontend.sessions import Sessions
from tmcy.engine.ranks.leader import Leader
from tmcy.generation.keys import Grammars, Guide
from tmcy.generation.recipe import make_recipe
from tmcy.models.config import ModelConfig

logger = logging.getLogger(__name__)

_Stage = tuple[Preparer, Callable[[], None]]


class Intake:
    """Does on the caller's thread whatever can fail for one request, so that nothing can in a step.

    Two things would block the caller, and have a thread each: waiting for the caller's stream, and
    compiling a grammar. Meanwhile the request holds its place in the queue, and others pass it.
    """

    def __init__(
        self,
        gateway: Gateway,
        replicas: Sequence[Leader],
        device: Device,
        model: ModelConfig,
        grammars: Grammars,
        config: TurbomindEngineConfig,
    ) -> None:
        """`device` is the first rank's."""
        self.sessions = Sessions(
            share_prefixes=config.enable_prefix_caching, forget=lambda replica, space: replicas[replica].forget(space)
        )
        self._gateway, self._replicas, self._model, self._grammars = gateway, replicas, model, grammars
        self._devices = [replica.device for replica in replicas] or [device]
        self._gpus = list(config.devices or range(config.tp * len(replicas)))[:: config.tp]
        self._has_followers = config.tp > 1
        self._streams = []
        for each in self._devices:
            with each.activate():
                self._streams.append(each.stream())
        self._waiter = Preparer("tmcy-inputs")
        self._compiler = Preparer("tmcy-grammars")
        gateway.on_end = self._settle

    def submit(
        self,
        owner: object,
        inputs: tuple[object, object, object],
        config: GenerationConfig | None,
        session: SessionParam | None,
        *,
        streaming: bool,
        callback: Callable[[], object] | None,
    ) -> RequestOutput:
        """`inputs` are the ids, the embeddings and their ranges."""
        ledger = Ledger(next(self._gateway.tickets))
        replica = self._route(session, inputs) if len(self._replicas) > 1 else 0
        output = RequestOutput(ledger, self._devices[replica], self._gateway.cancel)
        request = Request(ledger, output.state, owner, callback, streaming, replica)
        if streaming:
            ledger.progress.watch()
        try:
            self._gateway.check_open()
            stages = self._build(request, inputs, config, session)
            self._gateway.submit(request, ready=not stages)
            self._prepare(request, stages)
        except Exception as error:
            ledger.taps = None
            self._gateway.refuse(request, _as_refusal(error))
        except BaseException as error:  # Ctrl-C, say: nobody gets the output, so nothing may stay behind
            request.callback = None
            self._gateway.abandon(request, _as_refusal(error))
            raise
        return output

    def cancel(self, ticket: int) -> None:
        self._gateway.cancel(ticket)

    def end_session(self, session_id: int) -> Status:
        status = self.sessions.end(session_id)
        for replica in self._replicas:
            replica.catch_up()
        return status

    def close(self) -> None:
        for preparer in (self._waiter, self._compiler):
            preparer.close(timeout=1.0)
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

    def _build(
        self,
        request: Request,
        inputs: tuple[object, object, object],
        config: GenerationConfig | None,
        session: SessionParam | None,
    ) -> list[_Stage]:
        """Fill in `request.work`, and return what must still be done before it can run."""
        if not isinstance(config, GenerationConfig | None):
            raise ValueError(f"gen_config must be a GenerationConfig, not {checks.show(config)}")
        if not isinstance(session, SessionParam | None):
            raise ValueError(f"session must be a SessionParam, not {checks.show(session)}")
        config = config.snapshot() if config else GenerationConfig()
        session = session and SessionParam(session.id, session.step, session.start, session.end)
        ledger, shape, engine = request.ledger, self._model.shape, self._replicas[request.replica]
        arrays = CallerArrays(engine.device, shape)
        turn = arrays.read_prompt(*inputs)
        request.session_id = session.id if session else None
        prompt, space = self.sessions.begin(session, turn, ledger, request.replica)
        _check_length(engine, prompt.length, turn.length, draws=config.max_new_tokens != 0)
        recipe = make_recipe(
            config,
            prompt_length=prompt.length,
            session_len=engine.session_len,
            vocab=shape.vocab,
            eos_ids=self._model.eos_token_ids,
        )
        work = request.work = Work(prompt, recipe, space)
        ledger.prompt_length, ledger.wants_logprobs = prompt.length, config.logprobs is not None
        ledger.taps = arrays.make_taps(config, prompt.length - turn.length, prompt.length, recipe.max_length)

        stages: list[_Stage] = []
        if arrays.mark():
            stages.append((self._waiter, partial(self._wait_for, arrays, request.replica, prompt)))
        if recipe.guided:
            stages.append((self._compiler, partial(self._compile, work, ledger, _private_copy(config.response_format))))
        return stages

    def _prepare(self, request: Request, stages: Sequence[_Stage]) -> None:
        if stages:
            stages[0][0].submit(partial(self._run_stage, request, stages))

    def _run_stage(self, request: Request, stages: Sequence[_Stage]) -> None:
        if request.ledger.progress.ending:
            return
        try:
            stages[0][1]()
        except BaseException as error:  # a panic in the grammar engine is no Exception
            self._gateway.withdraw(request, _as_refusal(error))
            return
        self._prepare(request, stages[1:])
        if len(stages) == 1:
            self._gateway.promote(request)

    def _wait_for(self, arrays: CallerArrays, replica: int, prompt: Prompt) -> None:
        with self._devices[replica].activate(self._streams[replica]):
            arrays.wait()
            if self._has_followers and (ids := arrays.download_ids()) is not None:  # they get the ids from the host
                prompt.ids[-len(ids) :] = ids

    def _compile(self, work: Work, ledger: Ledger, response_format: Mapping[str, Any]) -> None:
        work.guide = Guide(self._grammars.matcher(response_format), ledger.progress.tokens, ledger.fail)

    def _settle(self, request: Request) -> None:
        if request.session_id is not None:
            self.sessions.settle(request.session_id)


def _check_length(engine: Leader, length: int, new: int, *, draws: bool) -> None:
    limit = engine.session_len
    if length + draws <= limit:
        return
    what = f"the input has {length} tokens" + (f" ({length - new} from the session)" if length > new else "")
    why = f"session_len is {limit}"
    if limit < engine.limits.session_len:
        why = f"the KV cache holds only {limit} (see cache_max_entry_count)"
    raise Refusal(Status.TOO_LONG, f"{what}, and {why}" + (", which must leave room for a new one" * draws))


def _private_copy(response_format: Any) -> Mapping[str, Any]:
    try:
        return copy.deepcopy(dict(response_format))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"response_format is not plain JSON data: {error}") from None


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
