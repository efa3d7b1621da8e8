"""Compiles the files of cuda/ with NVRTC, and keeps the cubins on disk. It needs no GPU."""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

SOURCES = Path(__file__).resolve().parents[2] / "cuda"

logger = logging.getLogger(__name__)


class CompileError(RuntimeError):
    """NVRTC refused a kernel."""


@dataclass(frozen=True)
class Target:
    """What to compile for.

    `portable` keeps to sm_80's instructions on any card, but for dependent launch if it `keeps_dependent_launch`.
    So Hopper can stand in for the cards before it, and for those after it.
    """

    capability: int
    portable: bool = False
    keeps_dependent_launch: bool = False

    @property
    def hopper(self) -> bool:
        return self.capability == 90 and not self.portable

    @property
    def dependent_launch(self) -> bool:
        return self.capability >= 90 and (not self.portable or self.keeps_dependent_launch)

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.hopper else f"sm_{self.capability}"


@dataclass(frozen=True)
class Variant:
    """A source file, and the macros that specialise it."""

    source: str
    macros: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, source: str, **macros: int) -> Variant:
        return cls(source, tuple(sorted({"BFLOAT16": 1, **macros}.items())))


def compile_variant(variant: Variant, target: Target, sources: Path = SOURCES) -> Path:
    """The path of the variant's cubin, compiled now unless the cache has it. Threads may share the work."""
    options = [
        f"-arch={target.architecture}",
        "-std=c++17",
        "-default-device",
        "-lineinfo",
        f"-DHOPPER={int(target.hopper)}",
        f"-DDEPENDENT_LAUNCH={int(target.dependent_launch)}",
        *(f"-D{name}={int(value)}" for name, value in variant.macros),
        # Two kernels that share a formula round it alike only if the compiler fuses none of its operations.
        *(["--fmad=false"] if ("INVARIANT", 1) in variant.macros else []),
    ]
    identity = repr((variant.source, options, _checked(nvrtc.nvrtcVersion()), _digest(sources)))
    name = f"{Path(variant.source).stem}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.cubin"
    path = cache_directory() / name
    if _is_whole(path):
        return path
    _check_target(target)
    cubin = _run_nvrtc(sources / variant.source, [*options, f"-I{sources}"])
    try:
        return _write(path, cubin)
    except OSError as error:
        return _write(Path(_spare_directory(str(path.parent), error.strerror).name) / name, cubin)


def cache_directory() -> Path:
    """$TMCY_CACHE_DIR, or else tmcy under the user's cache directory."""
    if chosen := os.environ.get("TMCY_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tmcy"


def _check_target(target: Target) -> None:
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    if target.capability not in known:
        major, minor = _checked(nvrtc.nvrtcVersion())
        raise CompileError(
            f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{target.capability}); install a newer one, with "
            'pip install -U nvidia-cuda-nvrtc-cu12, or in a new environment with tmcy\'s "cuda13" extra'
        )


@cache
def _digest(sources: Path) -> str:
    """Covers every header too, so that editing one compiles its users again."""
    digest = hashlib.sha256()
    for path in sorted(sources.rglob("*.cu*")):
        digest.update(path.relative_to(sources).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def _is_whole(path: Path) -> bool:
    """Cached cubins end with their own hash, since the driver trusts what it loads."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


def _write(path: Path, cubin: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory) / path.name
        draft.write_bytes(cubin + hashlib.sha256(cubin).digest())
        draft.replace(path)
    return path


@cache
def _spare_directory(unwritable: str, reason: str) -> tempfile.TemporaryDirectory[str]:
    logger.warning("cannot write to %s (%s), so kernels compile at each start; set TMCY_CACHE_DIR", unwritable, reason)
    return tempfile.TemporaryDirectory(prefix="tmcy-")


def _run_nvrtc(source: Path, options: list[str]) -> bytes:
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
            raise CompileError(f"{source.name} did not compile with {' '.join(options)}:\n{log.decode()}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed: {result[0]!r}")
    return result[1:]
