"""A real server on loopback, on a thread of the test's process."""

import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted import script
from tmcy import Pipeline
from tmcy.serve.server import listen, make_server
from tmcy.serve.settings import ServerSettings

HELLO = [{"role": "user", "content": "Hello"}]
UNIT = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "°F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
ENDLESS_STREAM = {"model": "tiny", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@dataclass
class Served:
    pipe: Pipeline
    url: str
    http: httpx.Client
    client: openai.OpenAI

    @property
    def address(self):
        return "127.0.0.1", self.http.base_url.port

    def post(self, path, **body):
        """The JSON of a request that is expected to succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": "tiny", "messages": HELLO, **fields})

    def complete(self, prompt="Hello", **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **fields)


@dataclass
class Scripted(Served):
    """A server of `tests.support.scripted`'s model. `header` is how its template starts the assistant's turn."""

    header: str

    def say(self, answer, after_result=""):
        """Scripts the answer to "Hello", and the one to a tool's result "sunny". Each is a text or a turn."""
        answers = {"Hello": answer, "sunny": after_result}
        script(self.pipe, {cue + self.header: self._written(turn) for cue, turn in answers.items()})

    def _written(self, turn):
        if isinstance(turn, str):
            return turn
        whole = self.pipe.chat_template.render([*HELLO, {"role": "assistant", **turn}], add_generation_prompt=False)
        return whole.removeprefix(self.pipe.chat_template.render(HELLO)).removesuffix("<eos>")


@contextmanager
def serving(pipe, send_buffer=None, **settings):
    server = make_server(pipe, ServerSettings("tiny", drain_seconds=1, **settings))
    with listen("127.0.0.1", 0) as listener:
        if send_buffer:  # connections inherit it
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer)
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


def raw_post(path, body, key="key"):
    """The bytes of a request, for a test that holds the socket itself."""
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nX-Api-Key: {key}\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


def events_of(response):
    """The data of a stream's events, without the final [DONE]."""
    lines = response.iter_lines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]
