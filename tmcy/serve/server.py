"""Runs the application under uvicorn."""

from __future__ import annotations

import gc
import socket
import ssl
import sys

import uvicorn

from tmcy.pipeline import Pipeline
from tmcy.serve.app import create_app
from tmcy.serve.settings import ServerSettings

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    """Takes the port. Call it before loading the model, so that a port in use is reported at once."""
    if not 0 <= port <= 65535:
        raise ValueError(f"the port must be between 0 and 65535, not {port}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it: no token waits
    return listener


def make_server(
    pipe: Pipeline, settings: ServerSettings, certificate: str | None = None, key: str | None = None
) -> uvicorn.Server:
    """Start it with `.run([listener])`. On SIGTERM or Ctrl-C it stops listening, and finishes what it has begun."""
    config = uvicorn.Config(
        create_app(pipe, settings),
        log_config=None,
        lifespan="off",
        ws="none",
        backlog=BACKLOG,
        timeout_graceful_shutdown=settings.drain_seconds,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise ValueError(f"{certificate} and {key} are not a certificate and its key in PEM form: {error}") from None
    return uvicorn.Server(config)


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    """Serves until a signal comes, as the process's one job."""
    gc.freeze()  # a full collection would walk every module and tokenizer table, and stall all the streams
    sys.setswitchinterval(0.001)  # a prefill needs the GIL, and would wait 5 ms for a busy event loop each time
    server.run([listener])
