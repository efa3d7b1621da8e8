"""The routes that change the engine for everybody: sleep, the prefix cache, weights and adapters.

Each needs a flag. They block, so they run on threads, as FastAPI's plain functions do.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated

from fastapi import FastAPI, Query, Request
from pydantic import Field

from tmcy.checkpoint.files import DTYPES, stored_tensors
from tmcy.core import checks
from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.routing import JsonRoutes, check_size, media_type
from tmcy.serve.core.schema import Body
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import Json
from tmcy.turbomind import TurboMind

_BINARY = "application/octet-stream"
_BINARY_BODY = {"requestBody": {"content": {_BINARY: {"schema": {"type": "string", "format": "binary"}}}}}


class DiskUpdateRequest(Body):
    model_path: str
    finished: bool = True


class LoadAdapterRequest(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_path: str
    load_inplace: bool = False


class UnloadAdapterRequest(Body):
    lora_name: str


def add_routes(app: FastAPI, routes: JsonRoutes, service: Service) -> None:
    engine, settings = service.pipe.engine, service.settings

    def check_sleep() -> None:
        if not (settings.allow_sleep or settings.allow_training):
            raise ApiError(403, "start the server with --enable-sleep to allow this", "sleep_disabled")

    def check_training() -> None:
        if not settings.allow_training:
            raise ApiError(403, "start the server with --enable-training to allow this", "disabled")

    def readable(name: str, param: str) -> Path:
        check_training()
        if settings.weights_dir is None:
            raise ApiError(403, "start the server with --weights-dir to allow this", "disabled")
        return _within(Path(settings.weights_dir).resolve(), name, param)

    @app.post("/sleep")
    def sleep(level: int = 1) -> Json:
        check_sleep()
        if level == 2 and not settings.allow_training:
            raise ApiError(400, "level 2 discards the weights; start the server with --enable-training to allow it")
        with _as_refusals():
            engine.sleep(0, level)
        return {"is_sleeping": engine.is_sleeping}

    @app.post("/wakeup")
    @app.post("/wake_up")  # vLLM's spelling
    def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> Json:
        check_sleep()
        with _as_refusals():
            engine.wake_up(0, [tag for listed in tags or ["default"] for tag in listed.split(",")])
        return {"is_sleeping": engine.is_sleeping}

    @app.post("/reset_prefix_cache")
    def reset_prefix_cache() -> Json:
        check_training()
        with _as_refusals():
            engine.reset_prefix_cache()
        return {"success": True}

    @app.post("/update_weights", openapi_extra=_BINARY_BODY)
    async def update_weights(request: Request, finished: bool = True) -> Json:
        check_training()
        if media_type(request) != _BINARY:
            raise ApiError(415, f"send a safetensors file as the body, with `Content-Type: {_BINARY}`")
        # Room for float32 tensors of a 4-bit model, and for the header.
        limit = 8 * _weight_bytes(engine) * engine.config.tp + 2**27
        check_size(int(request.headers.get("content-length", 0)), limit)
        try:
            with NamedTemporaryFile(prefix="tmcy-update-", suffix=".safetensors") as file:
                async for chunk in request.stream():
                    check_size(file.tell() + len(chunk), limit)
                    await asyncio.to_thread(file.write, chunk)
                file.flush()
                return await asyncio.to_thread(_update, engine, Path(file.name), "the upload", finished)
        except OSError as error:
            message = f"the upload cannot be kept in a temporary file ({error.strerror}); send smaller buckets"
            raise ApiError(413, message, "request_too_large") from None

    @routes.post("/update_weights_from_disk")
    def update_weights_from_disk(request: DiskUpdateRequest) -> Json:
        return _update(engine, readable(request.model_path, "model_path"), request.model_path, request.finished)

    @routes.post("/v1/load_lora_adapter")
    def load_lora_adapter(request: LoadAdapterRequest) -> Json:
        path, name = readable(request.lora_path, "lora_path"), request.lora_name
        service.check_adapter_name(name)
        if name in engine.adapter_names and not request.load_inplace:
            raise ApiError(400, f"the adapter {name!r} is already loaded; pass load_inplace to replace it")
        with _as_refusals(), _known_as(path, request.lora_path):
            engine.load_adapter(name, path)
        return {"adapters": engine.adapter_names}

    @routes.post("/v1/unload_lora_adapter")
    def unload_lora_adapter(request: UnloadAdapterRequest) -> Json:
        check_training()
        service.resolve_model(request.lora_name)
        with _as_refusals():
            engine.unload_adapter(request.lora_name)
        return {"adapters": engine.adapter_names}


def _weight_bytes(engine: TurboMind) -> int:
    """Of the first rank. An update needs the weights awake, and so does this."""
    if not (size := engine.memory_usage()["weights"]):
        raise ApiError(409, "the weights are asleep; first POST /wakeup?tags=weights", "asleep")
    return size


def _update(engine: TurboMind, path: Path, shown: str, finished: bool) -> Json:
    _weight_bytes(engine)
    with _as_refusals():
        with _known_as(path, shown):
            stored = stored_tensors(path)
        for name, tensor in stored.items():
            checks.choice(f"the dtype of {name}", tensor.format, DTYPES)
        engine.update_weights({name: tensor.mapped() for name, tensor in stored.items()}, finished=finished)
        missing = engine.missing_weights()
    return {"tensors": len(stored), "missing": missing, "weight_version": engine.weight_version}


def _within(root: Path, name: str, param: str) -> Path:
    """The file or directory of that name under `root`, if neither it nor a link in it leads outside."""
    try:
        path = (root / name).resolve()
        if not all(each.resolve().is_relative_to(root) for each in chain([path], path.rglob("*"))):
            raise ApiError(403, f"{param} leads outside the directory that --weights-dir names", "disabled", param)
        if path.exists():
            return path
    except (OSError, RuntimeError):  # a name that is too long, or a loop of links
        pass
    raise ApiError(404, f"there is no such {param} in the directory that --weights-dir names", param=param)


@contextmanager
def _known_as(path: Path, shown: str) -> Iterator[None]:
    """Errors call the path `shown`, which is the client's name for it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(str(error).replace(str(path), shown)) from None


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ApiError(400, str(error)) from None
    except (RuntimeError, MemoryError) as error:
        raise ApiError(503, str(error), "engine_unavailable") from None
