"""A program written against release 0.1.0 keeps its names, arguments, defaults and flags.

surface-0.1.0.txt is what the functions below listed for that release. Never edit it.
"""

import enum
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from tmcy import __all__ as exported
from tmcy.core.files import lines_of, read_text

RELEASED = set(Path(__file__).with_name("surface-0.1.0.txt").read_text().splitlines())

NAMED_IN_THE_DOCS = [
    "tmcy.text.grammar.GrammarCompiler",
    "tmcy.checkpoint.CheckpointError",
    "tmcy.serve.app.create_app",
    "tmcy.serve.settings.ServerSettings",
    "tmcy.core.engine_config.NOT_IMPLEMENTED",
]
MADE_BY_THE_ENGINE = {"ModelRequest", "RequestOutput", "RequestMetrics", "ScheduleMetrics"}  # no user constructs these


def parameters_of(path, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    for place, each in enumerate(parameters):
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({each.name})"
            if each.kind != each.KEYWORD_ONLY:
                yield f"{path}({each.name} at {place})"
            if isinstance(each.default, (str, int, float, type(None))):
                yield f"{path}({each.name}={each.default!r})"


def surface_of(path):
    module, name = path.rsplit(".", 1)
    thing = pkgutil.resolve_name(f"{module}:{name}")
    yield path
    if isinstance(thing, enum.EnumMeta):
        yield from (f"{path}.{member.name}={member.value}" for member in thing)
        return
    if name not in MADE_BY_THE_ENGINE:
        yield from parameters_of(path, thing)
    for member in [*dir(thing), *getattr(thing, "__annotations__", ())] if inspect.isclass(thing) else ():
        if not member.startswith("_") or member == "__call__":
            yield f"{path}.{member}"
            yield from parameters_of(f"{path}.{member}", getattr(thing, member, None))


def test_no_name_parameter_or_default_is_lost():
    paths = [f"tmcy.{name}" for name in exported] + NAMED_IN_THE_DOCS
    present = {entry for path in paths for entry in surface_of(path)}
    assert sorted(entry for entry in RELEASED - present if entry.startswith("tmcy.")) == []


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_no_flag_is_lost(tmcy, command):
    listed = " ".join(re.findall(r"^  (-.*?)(?:  |$)", tmcy(command, "--help").out, re.MULTILINE))
    present = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", listed))
    released = {entry.split()[-1] for entry in RELEASED if entry.startswith(f"tmcy {command} ")}
    assert released and sorted(released - present) == []


def test_the_helpers_that_the_released_examples_import_still_work(tmp_path):
    path = tmp_path / "documents.txt"
    path.write_text("één\r\n\r\ntwo\r\n", "utf-16", newline="")
    assert read_text(path) == "één\n\ntwo"
    with path.open("rb") as stream:
        assert list(lines_of(stream, "documents.txt")) == [(1, "één"), (2, ""), (3, "two")]


def test_the_ray_function_keeps_its_parameters():
    parameters = list(inspect.signature(pkgutil.resolve_name("tmcy.ray_data:generate")).parameters)
    assert parameters[:4] == ["dataset", "model", "backend_config", "gen_config"]
    assert {"column", "actors", "batch_size", "do_preprocess"} <= set(parameters)
