"""The routes."""

import time

from fastapi import FastAPI

from tmcy.serve.core.reply import Reply
from tmcy.serve.core.routing import JsonRoutes
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import Json
from tmcy.serve.openai.chat import ChatExchange
from tmcy.serve.openai.completions import CompletionExchange
from tmcy.serve.openai.schema import ChatRequest, CompletionRequest


def add_routes(app: FastAPI, routes: JsonRoutes, service: Service) -> None:
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tmcy",
        "max_model_len": service.pipe.engine.session_len,
    }

    def card_of(name: str) -> Json:
        return {"id": name, **card, "parent": None if name in service.model_names else service.settings.model_name}

    @app.get("/v1/models")
    async def list_models() -> Json:
        names = dict.fromkeys([*service.model_names, *service.pipe.engine.adapter_names])
        return {"object": "list", "data": [card_of(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        service.resolve_model(name)
        return card_of(name)

    @routes.post("/v1/chat/completions")
    def create_chat_completion(request: ChatRequest) -> Reply:
        return Reply(ChatExchange(request, service))

    @routes.post("/v1/completions")
    def create_completion(request: CompletionRequest) -> Reply:
        return Reply(CompletionExchange(request, service))
