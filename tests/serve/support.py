"""A real server on loopback, on a thread of the test's process."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai

from tmcy import Pipeline
from tmcy.serve.server import listen, make_server
from tmcy.serve.settings import ServerSettings

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS_STREAM = {"model": "tiny", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@dataclass
class Served:
    pipe: Pipeline
    url: str
    http: httpx.Client
    client: openai.OpenAI

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": "tiny", "messages": HELLO, **fields})

    def complete(self, prompt="Hello", **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **fields)


@contextmanager
def serving(pipe, **settings):
    server = make_server(pipe, ServerSettings("tiny", drain_seconds=1, **settings))
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with (
                httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client,
            ):
                yield Served(pipe, url, http, client)
        finally:
            server.should_exit = True
            thread.join()


def error_of(response):
    """The status and the message, once the body is seen to have OpenAI's shape."""
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["message"]
