"""Say what works on this machine, and how to fix what does not."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import json
import platform
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from tmcy.backend.gpu.probe import why_unavailable
from tmcy.cli.requirements import MODULES, install_command, missing, pip_command
from tmcy.core.generation_config import GenerationConfig
from tmcy.core.status import Status
from tmcy.turbomind import TurboMind

_CUPY_BUILDS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")

_TINY_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
}


@dataclass(frozen=True)
class Finding:
    """`state` is "ok", "absent" for an optional part that is not there, or "broken"."""

    subject: str
    state: str
    detail: str
    fix: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if something is broken, and 0 if all that is lacking is optional."


def run(arguments: argparse.Namespace) -> int:
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    findings = [
        Finding("python", "ok", f"{python}, tmcy {_version('tmcy') or 'not installed'}"),
        _packages("packages", "", "broken"),
        _packages("server", "serve", "absent"),
        _trial("cpu", "cpu"),
        _gpu(),
    ]
    for finding in findings:
        print(f"{finding.subject:<9} {finding.state:<7} {finding.detail}")
        if finding.fix:
            print(f"{'':<9} {'fix':<7} {finding.fix}")
    return int(any(finding.state == "broken" for finding in findings))


def _packages(subject: str, extra: str, state_if_lacking: str) -> Finding:
    if lacking := missing(extra):
        return Finding(subject, state_if_lacking, f"missing {', '.join(lacking)}", install_command(extra))
    return Finding(subject, "ok", ", ".join(f"{module} {_version(module)}" for module in MODULES[extra]))


def _gpu() -> Finding:
    obstacle, cuda = why_unavailable(), _cuda_of_driver()
    if not cuda:
        fix = "on a machine with an NVIDIA GPU, install a driver for CUDA 12.3 or later"
        return Finding("gpu", "absent", f"{obstacle}; models will run on the CPU", fix)
    install = install_command("cuda13" if cuda >= 13 else "cuda12")
    builds = [name for name in _CUPY_BUILDS if _version(name)]
    reinstall = f"{pip_command('uninstall', '-y', *builds)} && {install}"
    if len(builds) > 1:
        return Finding("gpu", "broken", f"{' and '.join(builds)} overwrite each other's files", reinstall)
    if builds == ["cupy-cuda13x"] and cuda < 13:
        return Finding("gpu", "broken", f"CuPy is for CUDA 13, and the driver supports CUDA {cuda}", reinstall)
    if obstacle is not None:
        return Finding("gpu", "broken", obstacle, None if builds and _version("cuda-bindings") else install)
    return _trial("gpu", "cuda", install)


def _trial(subject: str, device: str, fix: str | None = None) -> Finding:
    """Runs a tiny model with random weights. On a GPU that needs NVRTC, the CUDA headers and cuBLASLt."""
    config = {"device": device, "load_format": "random", "max_batch_size": 1, "cache_max_entry_count": 8}
    try:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "config.json").write_text(json.dumps(_TINY_MODEL))
            with TurboMind.from_pretrained(directory, config) as engine:
                output = engine.create_request().forward([1] * 400, GenerationConfig(max_new_tokens=2))
                if output.wait() != Status.FINISH:
                    raise RuntimeError(output.error)
                return Finding(subject, "ok", f"a test model ran on {engine.device.name}")
    except Exception as error:  # CuPy, NVRTC and the library finder each have errors of their own
        return Finding(subject, "broken", " ".join(str(error).split())[:300], fix)


def _cuda_of_driver() -> int:
    """The newest major version of CUDA that the driver supports, or 0 if there is no driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
