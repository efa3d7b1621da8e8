"""/v1/chat/completions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.core.wire import LEAST_LOGPROB, Json, encode_json, ranked
from tmcy.serve.openai.choices import ChoicesExchange
from tmcy.serve.openai.schema import ChatRequest
from tmcy.text.parsing import CallStart, Content, Delta, Message, Reasoning


class ChatExchange(ChoicesExchange):
    id_prefix = "chatcmpl-"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request: ChatRequest

    def jobs(self) -> list[Job]:
        request, choice = self.request, self.request.tool_choice or "auto"
        if request.top_logprobs and not request.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        conversation = request.conversation(
            request.messages,
            tool_choice=choice if isinstance(choice, str) else choice.plain(),
            parallel_calls=request.parallel_tool_calls is not False,
        )
        job = self.service.chat_job(conversation, request.generation_config(self.service.defaults, logprobs=logprobs))
        assert job.plan is not None
        self._job, self._parsers = job, [job.plan.parser() for _ in range(self.n)]
        self._calls: Counter[int] = Counter()  # by choice
        self._opened: set[int] = set()
        # OpenAI's client raises AttributeError for a field that it does not define, unless the field is sent.
        self._always: Json = {"reasoning_content": None} if self.service.chat_format.splits_reasoning else {}
        return [job]

    def choice(self, whole: Response) -> Json:
        parsed = Message.of(self._parse(whole))
        message: Json = {"role": "assistant", "content": parsed.content, **self._always}
        if parsed.reasoning_content is not None:
            message["reasoning_content"] = parsed.reasoning_content
        if parsed.tool_calls:
            self._calls[whole.choice] = len(parsed.tool_calls)
            calls = [_call(call.id, call.name, call.arguments) for call in parsed.tool_calls]
            message |= {"content": parsed.content or None, "tool_calls": calls}
        return self._entry(whole, "message", message)

    def body_extras(self, finished: Sequence[Response]) -> Json:
        return self.prompt_extras(self._job, finished[0], is_first=True)

    def events(self, piece: Response) -> str:
        events, index = "", piece.choice
        if is_first := index not in self._opened:
            self._opened.add(index)
            events = self._plain_chunk(index, '"role":"assistant","content":""')
        deltas = self._parse(piece)
        if is_first or piece.finish_reason or piece.logprobs or self.request.return_token_ids:
            extras = self.prompt_extras(self._job, piece, is_first)
        elif len(deltas) == 1 and isinstance(deltas[0], Content):  # nearly every piece
            return self._plain_chunk(index, f'"content":{encode_json(deltas[0].text)}')
        elif deltas:
            extras = {}
        else:
            return ""
        return events + self.chunk(encode_json(self._entry(piece, "delta", self._delta(index, deltas))), extras)

    def _parse(self, piece: Response) -> list[Delta]:
        parser = self._parsers[piece.choice]
        return parser.push(piece.text) + parser.finish() if piece.finish_reason else parser.push(piece.text)

    def _plain_chunk(self, index: int, delta: str) -> str:
        delta += ',"reasoning_content":null' if self._always else ""
        return self.chunk(f'{{"index":{index},"delta":{{{delta}}},"logprobs":null,"finish_reason":null}}')

    def _delta(self, choice: int, deltas: list[Delta]) -> Json:
        merged: Json = {}
        calls: dict[int, Json] = {}
        for delta in deltas:
            if isinstance(delta, (Content, Reasoning)):
                key = "content" if isinstance(delta, Content) else "reasoning_content"
                merged[key] = merged.get(key, "") + delta.text
            elif isinstance(delta, CallStart):
                self._calls[choice] += 1
                calls[delta.index] = {"index": delta.index, **_call(delta.id, delta.name, "")}
            else:
                call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
                call["function"]["arguments"] += delta.text
        return self._always | merged | ({"tool_calls": [*calls.values()]} if calls else {})

    def _entry(self, piece: Response, key: str, message: Json) -> Json:
        reason = "tool_calls" if piece.finish_reason == "stop" and self._calls[piece.choice] else piece.finish_reason
        logprobs = None
        if piece.logprobs is not None:
            scored = zip(piece.token_ids, piece.logprobs, strict=True)
            logprobs = {"content": [self._scored(*entry) for entry in scored]}
        entry = {"index": piece.choice, key: message, "logprobs": logprobs, "finish_reason": reason}
        return entry | self.answer_extras(piece)

    def _scored(self, token: int, scores: dict[int, float]) -> Json:
        top = [self._token(*entry) for entry in ranked(scores)[: self.request.top_logprobs or 0]]
        return self._token(token, max(scores[token], LEAST_LOGPROB)) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self.token_text(token), "logprob": logprob, "bytes": [*self._tokenizer.spellings[token]]}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
