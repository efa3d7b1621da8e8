"""Named values that modules hand to each other."""

from __future__ import annotations

from typing import Any, Generic, NoReturn, TypeVar, overload

T = TypeVar("T")


class Key(str, Generic[T]):
    """A name that carries the type of its value. It equals the plain string."""

    __slots__ = ()


class TensorMap(dict[str, Any]):
    """A dict whose values are typed when they are read with a declared `Key`."""

    @overload
    def __getitem__(self, key: Key[T]) -> T: ...

    @overload
    def __getitem__(self, key: str) -> Any: ...

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(key)

    def __missing__(self, key: str) -> NoReturn:
        names = ", ".join(map(str, list(self)[:8])) + (", ..." if len(self) > 8 else "")
        raise KeyError(f"{key} is not in the map, which holds {names or 'nothing'}")
