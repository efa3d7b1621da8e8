"""vLLM's /tokenize and /detokenize, and LMDeploy's /v1/encode."""

from typing import Annotated

from pydantic import Field

from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.routing import JsonRoutes
from tmcy.serve.core.schema import Body, Many, TokenIds
from tmcy.serve.core.service import Conversation, Service
from tmcy.serve.core.wire import Json
from tmcy.serve.openai.schema import ChatMessage, ChatPrompt


class TokenizeRequest(ChatPrompt):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[Many[ChatMessage], Field(min_length=1)] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds
    skip_special_tokens: bool = False


class EncodeRequest(Body):
    input: str | Many[str]
    do_preprocess: bool = False
    add_bos: bool = True


def add_routes(routes: JsonRoutes, service: Service) -> None:
    pipe = service.pipe

    @routes.post("/tokenize")
    def tokenize(request: TokenizeRequest) -> Json:
        service.resolve_model(request.model)
        if request.prompt is not None and request.messages is None:
            ids = service.encode(request.prompt, request.add_special_tokens)
        elif request.prompt is None and request.messages is not None:
            ids = service.encode(request.conversation(request.messages))
        else:
            raise ValueError("give exactly one of prompt and messages")
        spellings = pipe.tokenizer.spellings
        texts = [spellings[token].decode(errors="replace") for token in ids] if request.return_token_strs else None
        return {"count": len(ids), "max_model_len": pipe.engine.session_len, "tokens": ids, "token_strs": texts}

    @routes.post("/detokenize")
    def detokenize(request: DetokenizeRequest) -> Json:
        service.resolve_model(request.model)
        vocab = pipe.engine.vocab_size
        for position, token in enumerate(request.tokens):
            if not 0 <= token < vocab:
                param = f"tokens.{position}"
                raise ApiError(400, f"{param}: an id must be between 0 and {vocab - 1}", param=param)
        return {"prompt": pipe.tokenizer.decode(request.tokens, request.skip_special_tokens)}

    @routes.post("/v1/encode")
    def encode(request: EncodeRequest) -> Json:
        wraps, room, encoded = request.do_preprocess and pipe.chat_template.wraps_text, service.countable_tokens, []
        for text in [request.input] if isinstance(request.input, str) else request.input:
            prompt = Conversation([{"role": "user", "content": text}]) if wraps else text
            encoded.append(service.encode(prompt, request.add_bos))
            if (room := room - len(encoded[-1])) < 0:
                raise ValueError(f"the texts have more than {service.countable_tokens} tokens together")
        if isinstance(request.input, str):
            return {"input_ids": encoded[0], "length": len(encoded[0])}
        return {"input_ids": encoded, "length": [len(ids) for ids in encoded]}
