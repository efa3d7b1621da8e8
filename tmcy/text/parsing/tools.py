"""A request's tools, and what their schemas say of each argument."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tmcy.core import checks

Schema = Mapping[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
    | {"$schema", "$id", "$defs", "definitions"}
)
"""Keywords that constrain nothing."""

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_BRANCHES = 64
_MOST_CHOICES = 256  # as raw text each is a terminal of its own, and in JSON they are one


@dataclass(frozen=True)
class Text:
    """A parameter that takes only strings, or null too. `choices` is None if any string will do."""

    choices: tuple[str, ...] | None
    is_nullable: bool


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    is_strict: bool

    @cached_property
    def root(self) -> Schema:
        """The schema, or what it refers to."""
        branches = self._branches(self.schema)
        return branches[0] if len(branches) == 1 and branches[0] else self.schema

    @cached_property
    def required(self) -> list[str]:
        names = self.root.get("required")
        return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """Each parameter's schema."""
        listed = self.root.get("properties")
        listed = dict(listed) if isinstance(listed, Mapping) else {}
        return listed | {name: {} for name in self.required if name not in listed}

    def types(self, key: str) -> set[str]:
        """The JSON types that a parameter may have. Empty if the schema does not say."""
        each = [_types(branch) for branch in self._branches(self.parameters.get(key))]
        return set().union(*each) if all(each) else set()

    def text(self, key: str) -> Text | None:
        """What a grammar should allow as a parameter's raw text, or None if its value has to be JSON."""
        types = self.types(key)
        if types - {"null"} != {"string"}:
            return None
        branches = [branch for branch in self._branches(self.parameters[key]) if "string" in _types(branch)]
        if self.is_strict and any(branch.keys() - ANNOTATIONS - {"type", "enum", "const"} for branch in branches):
            return None
        listed = [_values(branch) for branch in branches]
        choices = tuple(value for values in listed for value in values if isinstance(value, str))
        if len(choices) > _MOST_CHOICES:
            return None
        return Text(choices if all(listed) else None, "null" in types)

    def _branches(self, schema: Any) -> list[Schema]:
        """The alternatives that a schema allows, with references followed. One that is too tangled allows all."""
        branches, waiting = [], [schema]
        for _ in range(_MOST_BRANCHES):
            if not isinstance(branch := waiting.pop(), Mapping):
                break
            keyword = next((keyword for keyword in ("$ref", "anyOf", "oneOf") if keyword in branch), None)
            if keyword is None:
                branches.append(branch)
            else:
                inner = [self._target(branch["$ref"])] if keyword == "$ref" else branch[keyword]
                if not isinstance(inner, list) or not all(isinstance(item, Mapping) for item in inner):
                    break
                siblings = {key: value for key, value in branch.items() if key != keyword}
                waiting += [{**siblings, **item} for item in inner[: _MOST_BRANCHES + 1]]
            if not waiting:
                return branches
        return [{}]

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target: Any = self.schema
        for step in reference.split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        return target


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def _values(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def _types(schema: Schema) -> set[str]:
    if values := _values(schema):
        return set(map(json_type, values))
    declared = schema.get("type")
    types = {name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)}
    return types | {"null"} if types and schema.get("nullable") is True else types


class ToolUse:
    """`tools`, `tool_choice` and `parallel_tool_calls` of OpenAI's Chat Completions, checked.

    Attributes:
        allowed: The tools that may be called, by name.
        is_forced: The answer must be a call.
        is_restricted: Some of the tools in the prompt may not be called.
        parallel: The answer may have more than one call.
    """

    def __init__(
        self, tools: Sequence[Any] | None, choice: str | Mapping[str, Any] | None = "auto", parallel: bool | None = True
    ) -> None:
        offered = {tool.name: tool for tool in map(_tool, tools or ())}
        self.parallel = parallel is not False
        match choice:
            case None | "auto" | "required":
                names, self.is_forced = list(offered), choice == "required"
            case "none":
                names, self.is_forced = [], False
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
                names, self.is_forced = [_tool(tool).name for tool in listed], mode == "required"
            case {"function": {"name": str(name)}}:
                names, self.is_forced, self.parallel = [name], True, False
            case _:
                kinds = '"auto", "none", "required", a tool or allowed_tools'
                raise ValueError(f"tool_choice must be {kinds}, not {checks.show(choice)}")
        for name in names:
            if name not in offered:
                raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
        if self.is_forced and not names:
            raise ValueError('tool_choice is "required", but there are no tools')
        self.allowed = {name: offered[name] for name in names}
        self.is_restricted = len(self.allowed) < len(offered)


def _tool(tool: Any) -> Tool:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name:
        raise ValueError(f'a tool must be {{"type": "function", "function": {{"name": ...}}}}, not {checks.show(tool)}')
    parameters = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(parameters, Mapping):
        raise ValueError(f"the parameters of the tool {name!r} must be a JSON schema, not {checks.show(parameters)}")
    return Tool(name, {"type": "object", **parameters}, function.get("strict") is True)
