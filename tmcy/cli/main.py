"""Picks the subcommand, and turns a failure into one line."""

from __future__ import annotations

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from tmcy import __version__
from tmcy.cli import bench, chat, check_env, embed, generate, serve
from tmcy.cli.terminal import PrintableFormatter, one_line

COMMANDS = {"generate": generate, "chat": chat, "embed": embed, "serve": serve, "bench": bench, "check-env": check_env}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    if argv is None and not getattr(arguments, "trust_remote_code", False):
        # transformers imports PyTorch if it finds it, which takes seconds. This process is ours, and has no use for it.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes any character, whatever the locale has
        sys.stdout.reconfigure(encoding="utf-8" if sys.stdout.encoding == "ascii" else None, errors="backslashreplace")
    level = getattr(arguments, "log_level", "WARNING")
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter("tmcy: %(message)s"))
    logging.basicConfig(handlers=[handler])
    for name in ("tmcy", "uvicorn"):
        logging.getLogger(name).setLevel(level)
    try:
        return COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `tmcy generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail too
        return 128 + signal.SIGPIPE
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        if level == "DEBUG":
            raise
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        print("tmcy: error:", one_line(message or type(error).__name__), file=sys.stderr)
        return 1


def _parse(argv: list[str]) -> argparse.Namespace:
    if argv[:2] == ["serve", "api_server"]:  # LMDeploy's spellings
        del argv[1]
    if argv[:1] == ["check_env"]:
        argv[0] = "check-env"
    overview = _Parser(
        prog="tmcy",
        description="An LLM inference engine.",
        epilog="\n".join(f"  {name:<11}{command.__doc__}" for name, command in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    overview.add_argument("--version", action="version", version=f"tmcy {__version__}")
    overview.add_argument("command", choices=COMMANDS)
    chosen = overview.parse_args(argv[:1])
    command = COMMANDS[chosen.command]
    parser = _Parser(prog=f"tmcy {chosen.command}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    return parser.parse_intermixed_args(argv[1:], chosen)  # so that a prompt may follow the flags
