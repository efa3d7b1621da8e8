"""Which packages of an extra are installed, and the command that installs it."""

from __future__ import annotations

import shlex
import sys
from importlib import metadata
from importlib.util import find_spec

MODULES = {
    "": ("numpy", "ml_dtypes", "safetensors", "transformers", "jinja2", "llguidance", "huggingface_hub", "tqdm"),
    "serve": ("fastapi", "uvicorn", "prometheus_client"),
}


def missing(extra: str) -> list[str]:
    """The modules of an extra, or of tmcy itself for "", that cannot be found."""
    return [module for module in MODULES[extra] if find_spec(module) is None]


def install_command(extra: str) -> str:
    """It names the packages, so it works wherever tmcy came from, unless tmcy itself is not installed."""
    try:
        declared = [entry.partition(";") for entry in metadata.requires("tmcy") or ()]
    except metadata.PackageNotFoundError:
        declared = []
    marker = f'extra == "{extra}"' if extra else ""
    packages = [package.strip() for package, _, condition in declared if condition.strip() == marker]
    return pip_command("install", *(packages or [f".[{extra}]" if extra else "."]))


def pip_command(*words: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *words])
