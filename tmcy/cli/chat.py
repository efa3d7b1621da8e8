"""Talk to a model in the terminal."""

from __future__ import annotations

import argparse
import contextlib
import sys

from tmcy.cli import options
from tmcy.cli.generate import show
from tmcy.pipeline import Session

_HELP = "End a line with \\ to go on. `end` starts a new conversation, `exit` or Ctrl-D leaves, Ctrl-C stops an answer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_generation_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    config = options.generation_config(arguments)
    with options.model_opener(arguments, one_reader=True) as opened, Session() as session:
        pipe, adapter = opened(), options.first_adapter(arguments)
        pipe.chat_template.render([{"role": "user", "content": "Hello"}])  # a model with no template fails now
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (importing it gives input() editing and history)
            print(_HELP)
        while (message := _read_message()) not in (None, "exit"):
            if message == "end":
                session.close()
            elif message:
                pieces = pipe.chat(message, session, config, stream_response=True, adapter_name=adapter)
                with contextlib.closing(pieces), contextlib.suppress(KeyboardInterrupt):
                    if error := show(pieces).error_message:
                        print(f"tmcy: {error} (`end` starts a new conversation)", file=sys.stderr)
    return 0


def _read_message() -> str | None:
    """None at the end of the input."""
    first, following = (">>> ", "... ") if sys.stdin.isatty() else ("", "")
    try:
        message = input(first).rstrip("\r")
        while message.endswith("\\"):
            message = message[:-1] + "\n" + input(following).rstrip("\r")
    except EOFError:
        return None
    return message.removeprefix("\ufeff").strip()
