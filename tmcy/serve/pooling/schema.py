"""The bodies of requests."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from tmcy.serve.core.schema import EngineBody, Many, Part, Prompts, ids_in, prompts_in
from tmcy.serve.openai.schema import ChatMessage


class PoolingBody(EngineBody):
    truncate: bool = False
    user: str | None = None  # only describes the request

    def inputs(self) -> list[Any]:
        """Texts, lists of ids or conversations."""
        raise NotImplementedError


class InputsRequest(PoolingBody):
    input: Prompts | None = None
    messages: Annotated[Many[ChatMessage], Field(min_length=1)] | None = None

    def inputs(self) -> list[Any]:
        if self.messages is None and self.input is not None:
            return prompts_in(self.input)
        if self.messages is not None and self.input is None:
            return [[message.turn() for message in self.messages]]
        raise ValueError("give exactly one of input and messages")

    def count_ids(self) -> int:
        return ids_in(self.input or "")


class EmbeddingRequest(InputsRequest):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None

    # Beyond OpenAI's API. These are the pipeline's.
    normalize: bool | None = None
    pooling: str | None = None
    prompt_name: str | None = None


class PoolingRequest(InputsRequest):
    encoding_format: Literal["float"] = "float"


class Document(Part):
    text: str


class RerankRequest(PoolingBody):
    query: str
    documents: Annotated[Many[str | Document], Field(min_length=1)]
    instruction: str | None = None
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool = True

    def inputs(self) -> list[Any]:
        return [document if isinstance(document, str) else document.text for document in self.documents]
