"""`pipeline()` and the calls that it offers, with LMDeploy's names."""

from __future__ import annotations

import logging
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tmcy.core import checks
from tmcy.core.engine_config import TurbomindEngineConfig, parse_engine_config
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.speculative_config import SpeculativeConfig
from tmcy.engine.frontend.output import RequestOutput
from tmcy.engine.worker.adapter_sources import locate_model
from tmcy.pipeline.answer import Answer
from tmcy.pipeline.batch import Batch
from tmcy.pipeline.job import Job
from tmcy.pipeline.job_maker import JobMaker
from tmcy.pipeline.pooler import Pooler
from tmcy.pipeline.pooling_task import PoolingTask, name_input
from tmcy.pipeline.prompts import as_lists, is_one_prompt
from tmcy.pipeline.response import Response
from tmcy.pipeline.session import Session
from tmcy.pipeline.variables import check_keywords, split_arguments
from tmcy.text.chat_template import ChatTemplate, ChatTemplateConfig
from tmcy.text.parsing import REASONING_PARSERS, TOOL_CALL_PARSERS, ChatFormat
from tmcy.text.tokenizer import PromptTooLong, Tokenizer
from tmcy.turbomind import TurboMind

logger = logging.getLogger(__name__)

Configs = GenerationConfig | Iterable[GenerationConfig | None] | None
"""One config for every prompt, or one for each."""

AdapterNames = str | Sequence[str | None] | None
"""One adapter for every prompt, or one for each."""

LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def pipeline(
    model_path: str | os.PathLike[str],
    backend_config: TurbomindEngineConfig | Mapping[str, Any] | str | None = None,
    chat_template_config: ChatTemplateConfig | None = None,
    log_level: str | None = None,
    max_log_len: int | None = None,
    trust_remote_code: bool = False,
    speculative_config: SpeculativeConfig | dict[str, Any] | None = None,
    allowed_media_domains: None = None,
    *,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> Pipeline:
    """Loads a model, from a directory or the Hugging Face hub, with its tokenizer and chat template.

    A PEFT adapter's directory brings its base model, and every prompt then has that adapter.

    Args:
        log_level: Sets the level of the "tmcy" logger. At "INFO" it records each prompt.
        max_log_len: How many characters of a prompt to record.
        trust_remote_code: Allows a tokenizer that is Python code from the checkpoint.
        speculative_config: Replaces that of `backend_config`.
        tool_call_parser: The name of the model's format of tool calls. By default its chat template shows it.
        reasoning_parser: "auto", or the name of a format. It puts reasoning in `reasoning_content`.
    """
    checks.choice("tool_call_parser", tool_call_parser, (None, *TOOL_CALL_PARSERS))
    checks.choice("reasoning_parser", reasoning_parser, (None, *REASONING_PARSERS))
    if allowed_media_domains is not None:
        raise ValueError("allowed_media_domains is not implemented: the models take only text")
    if log_level is not None:
        logging.getLogger("tmcy").setLevel(checks.choice("log_level", log_level.upper(), LOG_LEVELS))
    config = parse_engine_config(backend_config)
    if speculative_config is not None:
        config = replace(config, speculative_config=speculative_config)
    directory, adapter = locate_model(model_path, config, code=trust_remote_code)
    text_files = adapter if adapter and (adapter / "tokenizer_config.json").exists() else directory
    with ThreadPoolExecutor(1, "tokenizer") as pool, ExitStack() as on_failure:
        loading = pool.submit(_load_text, text_files, chat_template_config, trust_remote_code)
        engine = on_failure.enter_context(TurboMind.from_pretrained(adapter or directory, config))
        pipe = Pipeline(engine, *loading.result(), max_log_len, tool_call_parser, reasoning_parser)
        on_failure.pop_all()
    return pipe


def _load_text(
    directory: Path, template: ChatTemplateConfig | None, trust_remote_code: bool
) -> tuple[Tokenizer, ChatTemplate]:
    tokenizer = Tokenizer(directory, trust_remote_code)
    return tokenizer, ChatTemplate(tokenizer, template)


class Pipeline:
    """An engine with a tokenizer. Any number of threads and event loops may use it at once.

    A prompt is a string, a list of messages in OpenAI's form, or token ids. `prompts` is
    one prompt, or any iterable of them; it is read only as the engine has room. A prompt that cannot
    be served gets a response with `finish_reason` "error", and the others go on.

    Keyword arguments that a method does not name go to the chat template: `tools`, `enable_thinking`.
    `tool_choice` and `parallel_tool_calls` are as in OpenAI's API. `adapter_name` picks a LoRA adapter.
    """

    def __init__(
        self,
        engine: TurboMind,
        tokenizer: Tokenizer,
        chat_template: ChatTemplate,
        max_log_len: int | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.chat_template = chat_template
        self.chat_format = ChatFormat(chat_template, tokenizer, engine.eos_ids, tool_call_parser, reasoning_parser)
        self.job_maker = JobMaker(tokenizer, chat_template, engine.eos_ids, engine.session_len)
        self.pooler = Pooler(engine, tokenizer, chat_template)
        self._process = os.getpid()
        self._max_log_len = max_log_len

    def infer(
        self,
        prompts: Any,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: AdapterNames = None,
        use_tqdm: bool = False,
        **variables: Any,
    ) -> Any:
        """A `Response` for one prompt with `n` 1. Otherwise a list, ordered by prompt and then by choice.

        `do_preprocess` wraps each string in the chat template, as a user's turn.
        """
        prompts = as_lists(prompts)
        jobs = self._jobs(prompts, gen_config, do_preprocess, variables | {"adapter_name": adapter_name})
        with closing(self.batch(jobs, stream=False).responses()) as responses:
            return _in_order(_with_progress(responses, prompts, gen_config) if use_tqdm else responses, prompts)

    __call__ = batch_infer = infer

    def stream_infer(
        self,
        prompts: Any,
        sessions: Session | Sequence[Session] | Configs = None,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: AdapterNames = None,
        stream_response: bool = True,
        **variables: Any,
    ) -> Generator[Response, None, None]:
        """The pieces of all the answers as they come, told apart by `index` and `choice`.

        Without `stream_response`, whole answers as they finish. Closing or dropping the generator
        cancels those that are left. `sessions`, one for each prompt, serve only to `abort` it; a
        config may stand in their place.
        """
        listed: Any = [sessions] if isinstance(sessions, Session) else sessions
        if gen_config is None and not (isinstance(listed, Sequence) and listed and isinstance(listed[0], Session)):
            listed, gen_config = None, listed
        jobs = self._jobs(prompts, gen_config, do_preprocess, variables | {"adapter_name": adapter_name}, listed)
        return self.batch(jobs, stream_response).responses()

    async def async_infer(
        self, prompts: Any, gen_config: Configs = None, do_preprocess: bool = True, **variables: Any
    ) -> Any:
        """`infer` for asyncio. Cancelling the task cancels the requests."""
        prompts = as_lists(prompts)
        stream = self.async_stream_infer(prompts, gen_config, do_preprocess, stream_response=False, **variables)
        async with aclosing(stream):
            return _in_order([response async for response in stream], prompts)

    async_batch_infer = async_infer

    def async_stream_infer(
        self,
        prompts: Any,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        stream_response: bool = True,
        **variables: Any,
    ) -> AsyncGenerator[Response, None]:
        """`stream_infer` for asyncio. `prompts` is read on a worker thread."""
        return self.batch(self._jobs(prompts, gen_config, do_preprocess, variables), stream_response).async_responses()

    def session(self) -> Session:
        return Session()

    def chat(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        adapter_name: str | None = None,
        **variables: Any,
    ) -> Any:
        """Adds a turn to `session`, or to a new one. Returns the session or, with `stream_response`, the pieces.

        A turn that fails, or whose stream is left unfinished, does not enter the history.
        """
        if gen_config is not None and gen_config.n != 1:
            raise ValueError(f"a conversation takes one answer a turn, so n must be 1, not {gen_config.n}")
        session = Session() if session is None else session
        pieces = self._turn(prompt, session, gen_config, stream_response, variables | {"adapter_name": adapter_name})
        if stream_response:
            return pieces
        for _ in pieces:
            pass
        return session

    def get_ppl(
        self, input_ids: Sequence[int] | Iterable[Sequence[int]], adapter_name: AdapterNames = None
    ) -> list[float]:
        """The mean cross-entropy, in nats, of each list of ids. The perplexity is its exponential."""
        scoring = GenerationConfig(max_new_tokens=0, return_ppl=True)
        input_ids = as_lists(input_ids)
        responses = self.infer([input_ids] if is_one_prompt(input_ids) else input_ids, scoring, False, adapter_name)
        for response in responses:
            if response.ppl is None:
                raise ValueError(f"cannot score input {response.index}: {response.error_message or 'it was aborted'}")
        return [response.ppl for response in responses]

    def embed(
        self,
        inputs: Any,
        *,
        pooling: Literal["last", "mean"] | None = None,
        normalize: bool | None = None,
        dimensions: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        adapter_name: str | None = None,
        use_tqdm: bool = False,
    ) -> Any:
        """float32 [inputs, width] on the device, for texts or lists of ids. One that is unfit raises ValueError.

        The defaults come from sentence-transformers' files. Without those: the last token, normalised.

        Args:
            dimensions: Keep only that many, before normalising.
            prompt, prompt_name: A text to put before each input, or its name among the checkpoint's prompts.
            truncate: Cut an input that is too long, instead of refusing it.
        """
        task = self.pooler.embedding(
            pooling=pooling,
            normalize=normalize,
            dimensions=dimensions,
            prompt=prompt,
            prompt_name=prompt_name,
            truncate=truncate,
            adapter_name=adapter_name,
        )
        return task.stack(_finished(task, inputs, use_tqdm))

    def classify(
        self, inputs: Any, *, truncate: bool = False, adapter_name: str | None = None, use_tqdm: bool = False
    ) -> np.ndarray:
        """Each input's probability of each of `pooler.labels`, as a NumPy array. See `embed`."""
        task = self.pooler.classification(truncate=truncate, adapter_name=adapter_name)
        rows = [task.read(output) for output in _finished(task, inputs, use_tqdm)]
        return np.array(rows, np.float32).reshape(-1, len(self.pooler.labels))

    def get_reward_score(
        self, input_ids: Any, *, truncate: bool = False, adapter_name: str | None = None, use_tqdm: bool = False
    ) -> list[float]:
        """The score head's output for each list of ids, text or conversation. See `embed`."""
        task = self.pooler.reward(truncate=truncate, adapter_name=adapter_name)
        return [task.read(output).item() for output in _finished(task, input_ids, use_tqdm)]

    def rerank(
        self,
        query: str,
        documents: Any,
        *,
        instruction: str | None = None,
        truncate: bool = False,
        adapter_name: str | None = None,
        use_tqdm: bool = False,
    ) -> list[float]:
        """How relevant each document is to the query, in the documents' order. See `embed`."""
        task = self.pooler.ranking(query, instruction=instruction, truncate=truncate, adapter_name=adapter_name)
        return [task.read(output).item() for output in _finished(task, documents, use_tqdm)]

    def jobs(
        self,
        index: int,
        prompt: Any,
        config: GenerationConfig,
        templated: bool,
        arguments: Mapping[str, Any],
        session: Session | None = None,
    ) -> Iterator[Job | Response]:
        """For `batch`: a job for each of one prompt's answers or, if it cannot be served, an error response."""
        if logger.isEnabledFor(logging.INFO):
            logger.info("prompt %d: %s", index, repr(prompt)[: self._max_log_len])
        try:
            variables, use = split_arguments(arguments, self.chat_template, self.chat_format)
            job = self.job_maker.make(prompt, config, templated, variables, chat_format=self.chat_format, tool_use=use)
        except ValueError as error:
            return _refusals(index, config, error)
        job.index, job.session, job.adapter_name = index, session, arguments.get("adapter_name")
        job.parses = job.plan is not None and not job.plan.syntax.is_plain
        return job.choices()

    def batch(self, jobs: Iterable[Job | Response], stream: bool) -> Batch:
        """The level below `infer`, for a caller that makes its own jobs, with `jobs` or `job_maker`."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "this pipeline belongs to the parent process, and a forked child has none of its threads; "
                "share it between threads, or start the child with spawn and open a pipeline there"
            )
        # Twice what runs at once: a finished request's successor is already tokenised and queued.
        window = 2 * len(self.engine.config.local_leaders) * (self.engine.config.max_batch_size or 1)
        return Batch(jobs, lambda job: Answer(job, self.engine, self.tokenizer, stream), window)

    def close(self) -> None:
        if os.getpid() == self._process:
            self.engine.close()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *exception: Any) -> None:
        if os.getpid() == self._process:
            self.engine.__exit__(*exception)

    def _turn(
        self, prompt: Any, session: Session, config: GenerationConfig | None, stream: bool, variables: dict[str, Any]
    ) -> Generator[Response, None, None]:
        messages = [*session.messages, *([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)]
        jobs = self._jobs([messages], config, True, variables, [session])
        whole = Response("", 0, 0)
        with closing(self.batch(jobs, stream).responses()) as pieces:
            for piece in pieces:
                if whole.extend(piece).finish_reason is not None:
                    session.response = whole
                if piece.finish_reason not in (None, "error"):
                    session.messages = [*messages, whole.message()]
                    session.history.append((prompt, whole.text))
                yield piece

    def _jobs(
        self,
        prompts: Any,
        configs: Configs,
        templated: bool,
        variables: dict[str, Any],
        sessions: Sequence[Session] | None = None,
    ) -> Iterator[Job | Response]:
        """Checks the call now, and makes each job when it is drawn."""
        prompts = as_lists(prompts)
        if is_one_prompt(prompts):
            prompts = [prompts]
        if not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a prompt or an iterable of prompts, not {checks.show(prompts)}")
        if isinstance(configs, (Mapping, str)) or not isinstance(configs, (GenerationConfig, Iterable, type(None))):
            raise TypeError(
                f"gen_config must be a GenerationConfig, or one for each prompt, not {checks.show(configs)}"
            )
        adapters = names if isinstance(names := variables.get("adapter_name"), (list, tuple)) else None
        for name, values in (("configs", configs), ("sessions", sessions), ("adapter names", adapters)):
            if isinstance(values, Sized) and isinstance(prompts, Sized) and len(values) != len(prompts):
                raise ValueError(f"there are {len(prompts)} prompts and {len(values)} {name}")
        check_keywords(variables)
        each = zip(prompts, configs, strict=True) if isinstance(configs, Iterable) else zip(prompts, repeat(configs))

        def draw() -> Iterator[Job | Response]:
            for index, (prompt, config) in enumerate(each):
                session = sessions[index] if sessions else None
                if adapters is not None and index >= len(adapters):
                    raise ValueError(f"there are more prompts than the {len(adapters)} adapter names")
                arguments = variables if adapters is None else variables | {"adapter_name": adapters[index]}
                yield from self.jobs(index, prompt, config or _DEFAULT_CONFIG, templated, arguments, session)

        return draw()


_DEFAULT_CONFIG = GenerationConfig()


def _finished(task: PoolingTask, inputs: Any, use_tqdm: bool) -> Iterator[RequestOutput]:
    from tqdm import tqdm

    inputs = as_lists(inputs)
    inputs = [inputs] if is_one_prompt(inputs) else inputs
    if not isinstance(inputs, Iterable):
        raise TypeError(f"the inputs must be a text, a list of ids or an iterable of those, not {checks.show(inputs)}")
    total = len(inputs) if isinstance(inputs, Sized) else None
    with closing(task.outputs(inputs)) as outputs:
        for index, output in enumerate(tqdm(outputs, total=total, unit="input") if use_tqdm else outputs):
            if isinstance(output, ValueError):
                raise name_input(index, output)
            yield output


def _refusals(index: int, config: GenerationConfig, error: ValueError) -> Iterator[Response]:
    """The responses to a prompt that could not become a job."""
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else "invalid_request"
    for choice in range(config.n if isinstance(config.n, int) and config.n > 0 else 1):
        yield Response("", 0, 0, "error", index=index, choice=choice, error_code=code, error_message=str(error))


def _in_order(responses: Iterable[Response], prompts: Any) -> Response | list[Response]:
    ordered = sorted(responses, key=lambda response: (response.index, response.choice))
    return ordered[0] if is_one_prompt(prompts) and len(ordered) == 1 else ordered


def _with_progress(responses: Iterable[Response], prompts: Any, configs: Configs) -> Iterable[Response]:
    from tqdm import tqdm

    count = 1 if is_one_prompt(prompts) else len(prompts) if isinstance(prompts, Sized) else None
    if isinstance(configs, Iterable):
        total = sum(config.n if config else 1 for config in configs) if isinstance(configs, Sequence) else None
    else:
        total = count and count * (configs.n if configs else 1)
    return tqdm(responses, total=total, unit="answer")
