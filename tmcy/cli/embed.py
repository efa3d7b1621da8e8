"""Embed each text of a file."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import tee
from pathlib import Path
from typing import IO

import numpy as np

from tmcy.cli import options
from tmcy.cli.generate import add_input_arguments
from tmcy.cli.prompt_files import Item, is_stream, read_items
from tmcy.cli.terminal import one_line
from tmcy.core.pooling_params import POOLING_METHODS
from tmcy.pipeline.pooling_task import PoolingTask

Results = Iterable[tuple[Item, np.ndarray | ValueError]]

_FIELDS = ("index", "embedding", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="a new file: .npy for a matrix, else JSON Lines")
    group = parser.add_argument_group("pooling", "The defaults are the checkpoint's, else the last token, normalised.")
    group.add_argument("--pooling", choices=POOLING_METHODS)
    group.add_argument("--normalize", action=argparse.BooleanOptionalAction)
    group.add_argument("--dimensions", type=int, metavar="N", help="keep only the first N")
    group.add_argument("--prompt", metavar="TEXT", help="a text to put before each input")
    group.add_argument("--prompt-name", metavar="NAME", help="one of the checkpoint's prompts, such as query")
    group.add_argument("--truncate", action="store_true", help="cut a text that is too long, instead of refusing it")


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    source, target = arguments.input, arguments.output
    if source is None:
        raise ValueError("give --input FILE")

    def read() -> Iterator[Item]:
        return read_items(source, arguments.format, None, arguments.column)

    # Reading a file through once finds a bad line before the model loads. A pipe can be read only once.
    total = None if is_stream(source) else sum(1 for _ in read())
    if total == 0:
        raise ValueError(f"{source} holds no texts")
    with options.model_opener(arguments, one_reader=True) as opened, _new_file(target) as file:
        names = "pooling", "normalize", "dimensions", "prompt", "prompt_name", "truncate"
        settings = {name: getattr(arguments, name) for name in names}
        task = opened().pooler.embedding(**settings, adapter_name=options.first_adapter(arguments))
        with closing(_embed(task, read())) as results:
            shown = tqdm(results, total=total, unit="text", disable=None if target else True)
            if target and target.lower().endswith(".npy"):
                _write_matrix(shown, task.width, file)
            else:
                _write_lines(shown, file)
    return 0


def _embed(task: PoolingTask, items: Iterable[Item]) -> Generator[tuple[Item, np.ndarray | ValueError], None, None]:
    texts, adapters, owed = tee(items, 3)
    outputs = task.outputs((item.prompt for item in texts), (item.arguments.get("adapter_name") for item in adapters))
    written = failed = 0
    with closing(outputs):
        for output, item in zip(outputs, owed, strict=True):
            written += 1
            if isinstance(output, ValueError):
                failed += 1
                print(f"tmcy: {item.place}: {one_line(str(output))}", file=sys.stderr)
            yield item, output if isinstance(output, ValueError) else task.read(output)
    print(f"tmcy: {written} embeddings written, {failed} of them errors", file=sys.stderr)


def _write_lines(results: Results, file: IO[bytes]) -> None:
    for item, result in results:
        record = {f"input_{name}" if name in _FIELDS else name: value for name, value in item.extras.items()}
        record |= {"index": item.index} | ({} if item.id is None else {"id": item.id})
        record |= {"error": str(result)} if isinstance(result, ValueError) else {"embedding": result.tolist()}
        file.write(json.dumps(record).encode() + b"\n")


def _write_matrix(results: Results, width: int, file: IO[bytes]) -> None:
    """A text that failed has a row of NaN, so that rows still go with the input's."""

    def write_header(rows: int) -> None:  # NumPy pads it to one size for any number of rows
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    write_header(rows := 0)
    for _, result in results:
        file.write((np.full(width, np.nan) if isinstance(result, ValueError) else result).astype("<f4").tobytes())
        rows += 1
    write_header(rows)


@contextmanager
def _new_file(path: str | None) -> Iterator[IO[bytes]]:
    """Standard output, a pipe, or a file that takes its name only when it is whole."""
    if path is None or path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if is_stream(path):
        with open(path, "wb") as file:
            yield file
        return
    if os.path.exists(path) and os.path.getsize(path):
        raise ValueError(f"{path} exists; remove it, or name another output")
    partial = Path(f"{path}.{os.getpid()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
