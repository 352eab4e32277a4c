"""Immutable values that are quick to define and to make.

A frozen dataclass compiles six methods when its module loads, which was a quarter of our start-up, and takes four times
as long to build. A record is a dataclass that compiles one. It is frozen for the type checker, which all source passes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

_Class = TypeVar("_Class", bound=type[Any])


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def entity(cls: _Class) -> _Class:
    """A record that is equal only to itself."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` makes one up, slowly
    _add(cls, __repr__=_describe)
    dataclass(cls, repr=False, eq=False)
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: _Class) -> _Class:
    """Compared and hashed by its fields."""
    key = attrgetter(*(each.name for each in fields(entity(cls)) if each.compare))
    _add(
        cls,
        __eq__=lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented,
        __hash__=lambda self: hash(key(self)),
    )
    return cls


def _add(cls: type, **methods: Callable[..., object]) -> None:
    for name, method in methods.items():
        if name not in vars(cls):
            setattr(cls, name, method)


def _describe(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
