"""Hand each rule the stage results that it asks for, and no others."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TypeVar

Result = TypeVar("Result")


class Stages:
    """The results of the analysis, each of its own type. A function asks for one by annotating a parameter with it."""

    def __init__(self, *results: object) -> None:
        self._by_type = {type(result): result for result in results}

    def replacing(self, *results: object) -> "Stages":
        return Stages(*self._by_type.values(), *results)

    def bind(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """`function` with those parameters filled in. Any others must come first."""
        parameters = inspect.signature(function).parameters.values()
        wanted = {parameter.name: parameter.annotation for parameter in parameters}
        return partial(
            function, **{name: self._by_type[kind] for name, kind in wanted.items() if kind in self._by_type}
        )

    def call(self, function: Callable[..., Result]) -> Result:
        return self.bind(function)()
