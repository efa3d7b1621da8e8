"""Answer one prompt, or a file of them."""

from __future__ import annotations

import argparse
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain

from tmcy.cli import options
from tmcy.cli.digests import Run
from tmcy.cli.prompt_files import FORMATS, is_stream, read_items
from tmcy.cli.results_file import Slot, open_results, slots_of
from tmcy.cli.terminal import one_line
from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline import Pipeline, Response
from tmcy.pipeline.job import Job, config_of_choice
from tmcy.text.parsing import REASONING_PARSERS, TOOL_CALL_PARSERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="the answer streams to standard output")
    add_input_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="JSON Lines; an unfinished file is continued")
    parser.add_argument("-n", type=int, metavar="N", help="answers for each prompt of the input")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument("--tool-call-parser", choices=TOOL_CALL_PARSERS, help="default: by the chat template")
    parser.add_argument("--reasoning-parser", choices=REASONING_PARSERS, help="put reasoning in reasoning_content")
    options.add_generation_arguments(parser)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input", metavar="FILE", help="text, JSON Lines, JSON, CSV or TSV; - is standard input")
    parser.add_argument("--format", choices=FORMATS, help="of the input (default: by the file's name)")
    parser.add_argument("--column", metavar="NAME", help="the input's column or key that holds the prompt")


def run(arguments: argparse.Namespace) -> int:
    if (arguments.prompt is None) == (arguments.input is None):
        raise ValueError("give either a PROMPT or --input FILE")
    config = options.generation_config(arguments)
    for_files = [config.n > 1, arguments.output, arguments.format, arguments.column, options.parsers(arguments)]
    if arguments.input is None and any(for_files):
        raise ValueError("-n, --output, --format, --column and the parsers go with --input, not with a PROMPT")
    with options.model_opener(arguments, one_reader=True) as opened:
        if arguments.input is not None:
            _answer_file(arguments, config, opened)
            return 0
        templated, adapter = not arguments.raw, options.first_adapter(arguments)
        last = show(opened().stream_infer(arguments.prompt, None, config, templated, adapter))
    if last.error_message is not None:
        raise ValueError(last.error_message)
    return 0


def show(pieces: Iterable[Response]) -> Response:
    """Prints an answer as it grows, and returns its last piece."""
    shown = False
    try:
        for piece in pieces:
            print(piece.text, end="", flush=True)
            shown = shown or piece.finish_reason != "error"
    finally:
        if shown:
            print(flush=True)
    if piece.finish_reason == "length":
        print(f"tmcy: the answer was cut at its length limit, after {piece.generate_token_len} tokens", file=sys.stderr)
    return piece


def _answer_file(arguments: argparse.Namespace, config: GenerationConfig, opened: Callable[[], Pipeline]) -> None:
    from tqdm import tqdm

    source = arguments.input

    def read() -> Iterator[Slot]:
        return slots_of(read_items(source, arguments.format, config, arguments.column))

    # Reading a file through once finds a bad line before the model loads. A pipe can be read only once.
    total = None if is_stream(source) else sum(1 for _ in read())
    engine, template = options.engine_config(arguments), options.chat_template_config(arguments)
    this_run = Run(arguments.model, engine, template, arguments.raw, options.parsers(arguments))
    with open_results(arguments.output, this_run) as results:
        slots = read()
        earlier, first = results.skip_written(slots)
        if first is None and not earlier:
            raise ValueError(f"{source} holds no prompts")
        answers = [] if first is None else _in_input_order(opened(), chain([first], slots), not arguments.raw)
        hidden = None if arguments.output else True  # None shows the bar on a terminal
        written = failed = 0
        try:
            for slot, response in tqdm(answers, total=total, initial=earlier, unit="answer", disable=hidden):
                results.write(slot, response)
                written += 1
                if response.error_message is not None:
                    failed += 1
                    tqdm.write(f"tmcy: {slot[0].place}: {one_line(response.error_message)}", sys.stderr)
        except KeyboardInterrupt:
            if arguments.output:
                print("tmcy: interrupted; run the same command again to continue", file=sys.stderr)
            raise
    print(f"tmcy: {written} answers written, {failed} of them errors; {earlier} were there already", file=sys.stderr)


def _in_input_order(pipe: Pipeline, slots: Iterator[Slot], templated: bool) -> Iterator[tuple[Slot, Response]]:
    owed: deque[Slot] = deque()
    adapter = {"adapter_name": next(iter(pipe.engine.config.adapters or ()), None)}

    def jobs() -> Iterator[Job | Response]:
        for index, (item, choice) in enumerate(slots):
            owed.append((item, choice))
            config = config_of_choice(item.config, choice)
            yield from pipe.jobs(index, item.prompt, config, templated and not item.raw, adapter | item.arguments)

    early: dict[int, Response] = {}
    turn = 0
    with closing(pipe.batch(jobs(), stream=False).responses()) as responses:
        for response in responses:
            if response.finish_reason == "error" and pipe.engine.failure is not None:
                raise RuntimeError(f"the engine failed: {pipe.engine.failure}")  # unwritten, so a new run retries it
            early[response.index] = response
            while turn in early:
                yield owed.popleft(), early.pop(turn)
                turn += 1
