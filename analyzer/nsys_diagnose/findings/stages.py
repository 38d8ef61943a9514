"""Hand each rule the stage results that it asks for, and no others."""

import inspect
from collections.abc import Callable
from functools import partial
from types import UnionType
from typing import TypeVar, get_args

Result = TypeVar("Result")


def _types(annotation: type) -> tuple[type, ...]:
    """Of `Replay | None`, the None first, so that a result that there is replaces it."""
    return get_args(annotation)[::-1] if isinstance(annotation, UnionType) else (annotation,)


class Stages:
    """The results of the analysis, each of its own type. A function asks for one by annotating a parameter with it."""

    def __init__(self, *results: object) -> None:
        self._by_type = {type(result): result for result in results}

    def replacing(self, *results: object) -> "Stages":
        return Stages(*self._by_type.values(), *results)

    def bind(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """`function` with those parameters filled in. Any others must come first."""
        parameters = inspect.signature(function).parameters.values()
        given = {
            parameter.name: self._by_type[kind]
            for parameter in parameters
            for kind in _types(parameter.annotation)
            if kind in self._by_type
        }
        return partial(function, **given)

    def call(self, function: Callable[..., Result]) -> Result:
        return self.bind(function)()
