"""Result files: JSON that names the commit and the card."""

from __future__ import annotations

import argparse
import json
import subprocess
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from bench.suite import HERE


def save(arguments: argparse.Namespace, name: str, card: str, figures: dict[str, Any]) -> Path:
    """Write `name`.json. Figures that it already holds for this commit, card and config are kept."""
    path = Path(arguments.out, f"{name}.json")
    origin = {"commit": arguments.commit or _head(), "card": card, "engine": arguments.engine}
    earlier = json.loads(path.read_text()) if path.exists() else {}
    if all(earlier.get(key) == value for key, value in origin.items()):
        figures = earlier["figures"] | figures
    date = datetime.now(timezone.utc).date().isoformat()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**origin, "date": date, "figures": figures}, indent=1) + "\n")
    return path


def _head() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=HERE, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
