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

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [{"id": name, **card} for name in service.model_names]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        service.check_model(name)
        return {"id": name, **card}

    @routes.post("/v1/chat/completions")
    def create_chat_completion(request: ChatRequest) -> Reply:
        service.check_model(request.model)
        return Reply(ChatExchange(request, service))

    @routes.post("/v1/completions")
    def create_completion(request: CompletionRequest) -> Reply:
        service.check_model(request.model)
        return Reply(CompletionExchange(request, service))
