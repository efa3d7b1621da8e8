"""A client that streams many completions at once, and notes when each event arrives.

It speaks HTTP over bare sockets and parses almost nothing, so that it is the server that gets measured.
"""

from __future__ import annotations

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stream:
    """`arrivals` has a time for each event that carried a choice, by `time.monotonic`, which processes share."""

    arrivals: list[float]
    tokens: int


def stream_all(port: int, bodies: list[dict[str, Any]], start: float) -> list[Stream]:
    """Sends every request to loopback at the time `start`, and reads each to its end."""

    async def run() -> list[Stream]:
        requests = [_request(body) for body in bodies]
        await asyncio.sleep(start - time.monotonic())
        return await asyncio.gather(*(_stream(port, request) for request in requests))

    return asyncio.run(run())


def _request(body: dict[str, Any]) -> bytes:
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


async def _stream(port: int, request: bytes) -> Stream:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the server refused a request: {(await reader.read()).decode()}")
        arrivals: list[float] = []
        while True:
            event = await reader.readuntil(b"\n\n")  # the lengths of HTTP's chunks fall between events
            if b'"choices":[{' not in event:
                break
            arrivals.append(time.monotonic())
        last = json.loads(event.partition(b"data: ")[2])
        if "error" in last:
            raise RuntimeError(f"a request failed: {last['error']['message']}")
        await reader.read()
        return Stream(arrivals, last["usage"]["completion_tokens"])
    finally:
        writer.close()
