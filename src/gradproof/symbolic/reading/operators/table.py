"""What a row is given, and how it is registered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sympy import Expr, S

from ...nodes import compare
from ..draft import Draft
from ..entries import Array, Entry, Shape
from ..program import Kind, Unreadable

Row = Callable[..., Entry | Sequence[Entry]]
"""Takes the `Operation`, the first argument, and the others by torch's names. Gives the entry of each result."""
ROWS: dict[str, Row] = {}
F = TypeVar("F", bound=Row)


def row(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        ROWS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@dataclass(frozen=True)
class Operation:
    draft: Draft
    shapes: Sequence[Shape]
    """Of the results."""
    kind: Kind
    convention: Callable[[str, int, Expr], int]
    """Which of so many ways to take the slope at a kink of this name, where this is zero. The first is torch's."""
    reads_positions: bool
    """Whether the code anywhere asks where an extreme lies."""
    part_of: str
    is_forward: bool

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def position(self, subscript: Expr, size: Expr, wraps: bool = False) -> Expr:
        """A subscript that the code computed. It `wraps` if a negative one counts from the end."""
        return self.draft.as_position(subscript, size, is_forward=self.is_forward, wraps=wraps)

    def broadcast(self, operand: Any, shape: Shape | None = None) -> Entry:
        """The entries of an array or a number, spread over the shape of the result."""
        if not isinstance(operand, Array):
            return lambda *at: operand
        target = self.shape if shape is None else shape
        sizes = list(zip(operand.shape[::-1], target[::-1], strict=False))
        if any(
            own not in (1, other) and not self.draft.region.implies(compare(own, "==", other)) for own, other in sizes
        ):
            raise Unreadable("it may or may not broadcast")
        spare = max(len(operand.shape) - len(target), 0)

        def entry(*at: Expr) -> Expr:
            own = [S.Zero if size == 1 != other else each for (size, other), each in zip(sizes, at[::-1], strict=False)]
            return operand.at(*[S.Zero] * spare, *own[::-1])

        return entry
