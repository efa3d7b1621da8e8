import io
import shlex
import sys
from typing import NamedTuple

import pytest

from tmcy.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def tmcy(capsys, monkeypatch):
    """Runs the command in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)), "utf-8"))
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model(tiny_chat):
    """The arguments that open the tiny model with little memory."""
    return [
        str(tiny_chat.path),
        *shlex.split("--device cpu --session-len 256 --max-batch-size 4 --cache-max-entry-count 16"),
    ]
