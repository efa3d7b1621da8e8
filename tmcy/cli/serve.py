"""Serve a model over HTTP, with OpenAI's API."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from dataclasses import fields
from typing import Any

from tmcy.cli import options
from tmcy.cli.requirements import install_command, missing
from tmcy.serve.settings import ServerSettings
from tmcy.text.tool_calls import PARSERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_limit(flag: str, name: str, meaning: str) -> None:
        default = getattr(ServerSettings, name)
        parser.add_argument(
            flag, dest=name, type=int, metavar="N", default=default, help=f"{meaning} (default: {default})"
        )

    parser.add_argument("--server-name", "--host", default="127.0.0.1", metavar="HOST", help="default: 127.0.0.1")
    parser.add_argument(
        "--server-port", "--port", type=int, default=23333, metavar="N", help="default: 23333; 0 is any"
    )
    parser.add_argument("--model-name", metavar="NAME", help="what requests call the model (default: MODEL)")
    parser.add_argument("--api-keys", nargs="+", metavar="KEY", help="bearer tokens (default: $TMCY_API_KEYS, or none)")
    parser.add_argument("--ssl", action="store_true", help="serve HTTPS with $SSL_CERTFILE and $SSL_KEYFILE")
    parser.add_argument("--allow-origins", nargs="+", default=(), metavar="ORIGIN", help="for browsers (default: none)")
    parser.add_argument("--enable-sleep", dest="allow_sleep", action="store_true", help="allow /sleep and /wakeup")
    parser.add_argument("--tool-call-parser", choices=PARSERS, help="default: by the chat template")
    parser.add_argument(
        "--generation-config",
        choices=["auto", "none"],
        default="auto",
        help="auto takes the sampling defaults from the model's generation_config.json",
    )
    add_limit("--max-body-bytes", "max_body_bytes", "the largest request")
    add_limit("--max-choices", "max_choices", "the largest n")
    add_limit("--max-queue", "max_queue", "the most answers running or waiting")
    add_limit("--max-concurrent-requests", "max_concurrent_requests", "the most requests in the engine; others wait")
    add_limit("--drain-seconds", "drain_seconds", "how long running requests may go on after SIGTERM")
    options.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if absent := missing("serve"):
        raise ValueError(f"the server needs {', '.join(absent)}; run: {install_command('serve')}")
    from tmcy.serve import server

    settings, tls = _settings(arguments), _tls_files() if arguments.ssl else ()
    # uvicorn drains on SIGTERM and then passes the signal on, to here. Exiting by an exception closes the engine.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    host = arguments.server_name
    with (
        options.model_opener(arguments, one_reader=False) as opened,
        server.listen(host, arguments.server_port) as listener,
    ):
        ready = server.make_server(opened(), settings, *tls)
        url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"tmcy: serving {settings.model_name} at {url}/v1", file=sys.stderr, flush=True)
        server.run(ready, listener)
    return 0


def _settings(arguments: argparse.Namespace) -> ServerSettings:
    values: dict[str, Any] = {field.name: getattr(arguments, field.name, None) for field in fields(ServerSettings)}
    keys = arguments.api_keys or ([os.environ["TMCY_API_KEYS"]] if "TMCY_API_KEYS" in os.environ else [])
    derived = {
        "model_name": arguments.model_name or arguments.model,
        "api_keys": [key.strip() for listed in keys for key in listed.split(",")],
        "model_defaults": arguments.generation_config == "auto",
    }
    return ServerSettings(**(values | derived))


def _tls_files() -> tuple[str, ...]:
    names = ("SSL_CERTFILE", "SSL_KEYFILE")
    for name in names:
        if not os.path.isfile(os.environ.get(name, "")):
            raise ValueError(f"--ssl needs the environment variable {name} to name a file")
    return tuple(os.environ[name] for name in names)
