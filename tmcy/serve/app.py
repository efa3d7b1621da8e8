"""Puts the core and the protocols together."""

from functools import partial

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tmcy.pipeline import Pipeline
from tmcy.serve.anthropic import routes as anthropic
from tmcy.serve.anthropic.exchange import error_body as anthropic_error_body
from tmcy.serve.core.errors import ApiError, error_body
from tmcy.serve.core.guard import Guard, route_path
from tmcy.serve.core.routing import JsonRoutes
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import Json, encode_json
from tmcy.serve.openai import routes as openai
from tmcy.serve.pooling import routes as pooling
from tmcy.serve.responses import routes as responses
from tmcy.serve.settings import ServerSettings
from tmcy.serve.trainer import control, generate, tokens


def create_app(pipe: Pipeline, settings: ServerSettings) -> FastAPI:
    """An ASGI application that serves `pipe`, which stays the caller's to close."""
    app = FastAPI(title="tmcy", docs_url=None, redoc_url=None)
    service = app.state.service = Service(pipe, settings)
    routes = JsonRoutes(app, settings.max_body_bytes)
    openai.add_routes(app, routes, service)
    responses.add_routes(routes, service)
    anthropic.add_routes(routes, service)
    pooling.add_routes(routes, service)
    generate.add_routes(routes, service)
    tokens.add_routes(routes, service)
    control.add_routes(app, routes, service)
    _add_status_routes(app, service)

    refuse = partial(_refuse, service)
    for kind in (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    if settings.api_keys:
        app.add_middleware(Guard, keys=settings.api_keys, refuse=refuse)
    if settings.allow_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allow_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _add_status_routes(app: FastAPI, service: Service) -> None:
    engine = service.pipe.engine

    @app.get("/health")
    async def health() -> Json:
        if engine.failure is not None:
            raise ApiError(503, f"the engine has failed: {engine.failure}", "engine_unavailable")
        return {"status": "ok"}

    @app.get("/metrics")
    async def report_metrics() -> Response:
        return Response(service.metrics.report(service.admission.answers), media_type=CONTENT_TYPE_LATEST)

    @app.get("/is_sleeping")
    async def is_sleeping() -> Json:
        return {"is_sleeping": engine.is_sleeping}


async def _refuse(service: Service, request: Request, cause: Exception) -> Response:
    """Every error status goes through here, to be counted, logged and given its protocol's shape."""
    if isinstance(cause, ClientDisconnect):  # while it was sending, so nobody reads this
        return Response(status_code=400)
    error, headers = _as_api_error(cause, request), cause.headers if isinstance(cause, HTTPException) else None
    service.log.refused(request.scope, error)
    shape = anthropic_error_body if route_path(request.scope).startswith(anthropic.PREFIX) else error_body
    return Response(encode_json(shape(error)), error.status, headers or error.headers, "application/json")


def _as_api_error(cause: Exception, request: Request) -> ApiError:
    if isinstance(cause, ApiError):
        return cause
    if isinstance(cause, RequestValidationError):  # of a query parameter
        first = cause.errors()[0]
        return ApiError(400, f"{first['loc'][1]}: {first['msg']}", param=first["loc"][1])
    if isinstance(cause, HTTPException):
        return ApiError(cause.status_code, f"{cause.detail}: {request.method} {request.scope['path']}")
    return ApiError(500, "the server failed; its log has the cause", "internal_error")
