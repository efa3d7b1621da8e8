"""The routes."""

import time
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from tmcy.core import checks
from tmcy.core.files import read_settings
from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline import Pipeline
from tmcy.serve.chat import ChatExchange
from tmcy.serve.completions import CompletionExchange
from tmcy.serve.errors import ApiError
from tmcy.serve.guard import Guard
from tmcy.serve.metrics import Metrics
from tmcy.serve.protocol import ChatRequest, CompletionRequest
from tmcy.serve.reply import Admission, Reply
from tmcy.serve.settings import ServerSettings
from tmcy.text.tool_calls import detect_parser
from tmcy.turbomind import TurboMind

_OPENAI_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def create_app(pipe: Pipeline, settings: ServerSettings) -> FastAPI:
    """An ASGI application that serves `pipe`, which stays the caller's to close."""
    app = FastAPI(title="tmcy", docs_url=None, redoc_url=None)
    admission, metrics = Admission(settings), Metrics(pipe.engine)
    _add_openai_routes(app, pipe, settings, admission, metrics)
    _add_status_routes(app, pipe.engine, admission, metrics)
    _add_sleep_routes(app, pipe.engine, settings.allow_sleep)
    for kind in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(Guard, settings=settings)
    if settings.allow_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allow_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _add_openai_routes(
    app: FastAPI, pipe: Pipeline, settings: ServerSettings, admission: Admission, metrics: Metrics
) -> None:
    defaults = _OPENAI_DEFAULTS | (_model_defaults(pipe.engine.model_dir) if settings.model_defaults else {})
    parser = settings.tool_call_parser or detect_parser(pipe.chat_template.sources.values())
    card = {
        "id": settings.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tmcy",
        "max_model_len": pipe.engine.session_len,
    }

    def check_model(name: str) -> None:
        if name != settings.model_name:
            message = f"there is no model {checks.show(name)}; this server has {settings.model_name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        check_model(name)
        return card

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        check_model(request.model)
        return Reply(ChatExchange(request, pipe, defaults, parser), admission, metrics)

    @app.post("/v1/completions")
    async def create_completion(request: CompletionRequest) -> Response:
        check_model(request.model)
        return Reply(CompletionExchange(request, pipe, defaults), admission, metrics)


def _add_status_routes(app: FastAPI, engine: TurboMind, admission: Admission, metrics: Metrics) -> None:
    @app.get("/health")
    async def health() -> dict[str, str]:
        if engine.failure is not None:
            raise ApiError(503, f"the engine has failed: {engine.failure}", "engine_unavailable")
        return {"status": "ok"}

    @app.get("/metrics")
    async def report_metrics() -> Response:
        return Response(metrics.report(admission.answers), media_type=CONTENT_TYPE_LATEST)

    @app.get("/is_sleeping")
    async def is_sleeping() -> dict[str, bool]:
        return {"is_sleeping": engine.is_sleeping}


def _add_sleep_routes(app: FastAPI, engine: TurboMind, allowed: bool) -> None:
    """These block, so they are plain functions, which FastAPI runs on a thread."""

    def change(method: Any, argument: Any) -> dict[str, bool]:
        if not allowed:
            raise ApiError(403, "start the server with --enable-sleep to allow this", "sleep_disabled")
        try:
            method(0, argument)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        except (RuntimeError, MemoryError) as error:
            raise ApiError(503, str(error), "engine_unavailable") from None
        return {"is_sleeping": engine.is_sleeping}

    @app.post("/sleep")
    def sleep(level: int = 1) -> dict[str, bool]:
        if level != 1:
            raise ApiError(400, "level must be 1: level 2 discards the weights, and the server cannot be sent new ones")
        return change(engine.sleep, level)

    @app.post("/wakeup")
    def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> dict[str, bool]:
        return change(engine.wake_up, [tag for listed in tags or ["default"] for tag in listed.split(",")])


def _model_defaults(directory: Path) -> dict[str, Any]:
    def sampling_part(given: dict[str, Any]) -> dict[str, Any]:
        defaults = {name: given[name] for name in _OPENAI_DEFAULTS if given.get(name) is not None}
        GenerationConfig(**defaults)  # a bad one is reported now, and not to every client
        return defaults

    path = directory / "generation_config.json"
    return read_settings(path, sampling_part) if path.is_file() else {}


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return _explain(error, request.url.path).response()
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()
        response.headers.update(error.headers or {})
        return response
    return ApiError(500, "the server failed; its log has the cause", "internal_error").response()


def _explain(error: RequestValidationError, path: str) -> ApiError:
    """The first of the validator's complaints, as one sentence."""
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return ApiError(400, f"the request is not valid JSON: character {first['loc'][1]}: {first['ctx']['error']}")
    # The validator also names the branch of a union that it tried, as in ("stop", "list[str]", 0).
    place = [str(step) for step in first["loc"][1:] if "[" not in str(step) and "-" not in str(step) and step != "str"]
    param = ".".join(place) or None
    if first["type"] == "extra_forbidden":
        try:
            known = (ChatRequest if "chat" in path else CompletionRequest).model_fields
            checks.known_keys("field", first["loc"][-1:], known)
        except ValueError as unknown:
            return ApiError(400, str(unknown), param=param)
    return ApiError(400, f"{param or 'the request'}: {first['msg']}", param=param)
