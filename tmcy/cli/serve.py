"""Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
from dataclasses import fields
from typing import Any

from tmcy.cli import options
from tmcy.cli.requirements import install_command, missing
from tmcy.serve.settings import STATUS_LOGGER, ServerSettings
from tmcy.text.parsing import REASONING_PARSERS, TOOL_CALL_PARSERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_limit(flag: str, name: str, meaning: str) -> None:
        default = getattr(ServerSettings, name)
        parser.add_argument(
            flag, dest=name, type=int, metavar="N", default=default, help=f"{meaning} (default: {default})"
        )

    def add_switch(name: str, allowed: str, *flags: str) -> None:
        parser.add_argument(*flags, dest=name, action="store_true", help=f"allow {allowed}")

    parser.add_argument("--server-name", "--host", default="127.0.0.1", metavar="HOST", help="default: 127.0.0.1")
    parser.add_argument(
        "--server-port", "--port", type=int, default=23333, metavar="N", help="default: 23333; 0 is any"
    )
    parser.add_argument("--model-name", metavar="NAME", help="what requests call the model (default: MODEL)")
    parser.add_argument("--served-model-name", nargs="+", default=[], metavar="NAME", help="the same, or several names")
    parser.add_argument("--api-keys", "--api-key", nargs="+", metavar="KEY", help="default: $TMCY_API_KEYS, or none")
    parser.add_argument("--ssl", action="store_true", help="serve HTTPS with $SSL_CERTFILE and $SSL_KEYFILE")
    parser.add_argument("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    parser.add_argument("--ssl-keyfile", metavar="FILE", help="and this key")
    parser.add_argument("--allow-origins", nargs="+", default=(), metavar="ORIGIN", help="for browsers (default: none)")
    add_switch("allow_sleep", "/sleep at level 1, and /wakeup", "--enable-sleep", "--enable-sleep-mode")
    add_switch("allow_abort_all", "/abort_request to abort everybody's requests", "--enable-abort-handling")
    add_switch(
        "allow_training", "those, level-2 sleep, /reset_prefix_cache, and new weights or adapters", "--enable-training"
    )
    parser.add_argument(
        "--weights-dir", metavar="DIR", help="the only place that weights and adapters may be loaded from"
    )
    parser.add_argument("--tool-call-parser", choices=TOOL_CALL_PARSERS, help="default: by the chat template")
    parser.add_argument(
        "--reasoning-parser", choices=REASONING_PARSERS, help="put a chat's reasoning in reasoning_content"
    )
    parser.add_argument(
        "--generation-config",
        choices=["auto", "none", "vllm"],
        default="auto",
        help="auto takes the sampling defaults from the model's generation_config.json; vllm is none",
    )
    add_limit("--max-body-bytes", "max_body_bytes", "the largest request")
    add_limit("--max-choices", "max_choices", "the largest n")
    add_limit("--max-logprobs", "max_logprobs", "the most alternatives beside a token")
    add_limit("--max-queue", "max_queue", "the most answers running or waiting")
    add_limit("--max-concurrent-requests", "max_concurrent_requests", "the most requests in the engine; others wait")
    add_limit("--drain-seconds", "drain_seconds", "how long running requests may go on after SIGTERM")
    add_limit("--log-interval", "log_interval", "seconds between lines of throughput and queue; 0 is none")
    options.add_model_arguments(parser)
    _add_vllm_arguments(parser)


def _add_vllm_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("vLLM's spellings")
    unset = argparse.SUPPRESS  # the flag that it stands for has the default
    group.add_argument(
        "--disable-log-stats",
        dest="log_interval",
        action="store_const",
        const=0,
        default=unset,
        help="--log-interval 0",
    )
    for flag in ("--enable-auto-tool-choice", "--enable-chunked-prefill"):
        group.add_argument(flag, action="store_true", help="always on")


def run(arguments: argparse.Namespace) -> int:
    if absent := missing("serve"):
        raise ValueError(f"the server needs {', '.join(absent)}; run: {install_command('serve')}")
    from tmcy.serve import server

    settings, tls = _settings(arguments), _tls_files(arguments)
    if arguments.log_level == "WARNING":
        logging.getLogger(STATUS_LOGGER).setLevel(logging.INFO)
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
    names = [name for name in (arguments.model_name, *arguments.served_model_name) if name] or [arguments.model]
    derived = {
        "model_name": names[0],
        "model_aliases": names[1:],
        "api_keys": [key.strip() for listed in keys for key in listed.split(",")],
        "model_defaults": arguments.generation_config == "auto",
    }
    return ServerSettings(**(values | derived))


def _tls_files(arguments: argparse.Namespace) -> tuple[str, ...]:
    """The certificate and its key, or nothing for plain HTTP."""
    flags = {"certfile": arguments.ssl_certfile, "keyfile": arguments.ssl_keyfile}
    if not (arguments.ssl or any(flags.values())):
        return ()
    paths = {name: path or os.environ.get(f"SSL_{name.upper()}", "") for name, path in flags.items()}
    for name, path in paths.items():
        if not os.path.isfile(path):
            raise ValueError(f"HTTPS needs --ssl-{name} or the environment variable SSL_{name.upper()} to name a file")
    return tuple(paths.values())
