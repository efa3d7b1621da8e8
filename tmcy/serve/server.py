"""Runs the application under uvicorn."""

from __future__ import annotations

import asyncio
import gc
import socket
import ssl
import sys
from typing import Any

import uvicorn

from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline import Pipeline
from tmcy.serve.app import create_app
from tmcy.serve.core.log import log_summary, logger
from tmcy.serve.settings import ServerSettings

BACKLOG = 4096

UPLOAD_GRACE_SECONDS = 1
"""How long a request that is still being sent at SIGTERM has to arrive."""


class Server(uvicorn.Server):
    """Ends what outlasts the drain by closing its connection. uvicorn would cancel it, and log a traceback."""

    def __init__(self, config: uvicorn.Config, drain_seconds: int) -> None:
        super().__init__(config)
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(UPLOAD_GRACE_SECONDS, self._close_uploads)
        loop.call_later(self._drain_seconds, self._close_all)
        await super().shutdown(sockets)
        if self.server_state.tasks:  # a second Ctrl-C has cut the drain short
            self._close_all()
            await asyncio.wait(self.server_state.tasks, timeout=1)

    def _close_uploads(self) -> None:
        connections: list[Any] = list(self.server_state.connections)
        for connection in connections:
            if connection.cycle is not None and connection.cycle.more_body:
                connection.transport.abort()

    def _close_all(self) -> None:
        if connections := list(self.server_state.connections):
            logger.warning("closing %d connections whose requests have not ended", len(connections))
        for connection in connections:
            connection.transport.abort()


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
        timeout_graceful_shutdown=settings.drain_seconds + 5,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise ValueError(f"{certificate} and {key} are not a certificate and its key in PEM form: {error}") from None
    return Server(config, settings.drain_seconds)


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    """Serves until a signal comes, as the process's one job."""
    app: Any = server.config.app
    pipe = app.state.service.pipe
    log_summary(pipe.engine, app.state.service.chat_format)
    # The first grammar keeps the GIL while it reads the vocabulary, so let that be before there are streams to stall.
    if pipe.engine.model_config.has_lm_head:
        pipe([0], GenerationConfig(max_new_tokens=1, response_format={"type": "json_object"}))
    gc.freeze()  # a full collection would walk every module and tokenizer table, and stall all the streams
    sys.setswitchinterval(0.001)  # a prefill needs the GIL, and would wait 5 ms for a busy event loop each time
    server.run([listener])
