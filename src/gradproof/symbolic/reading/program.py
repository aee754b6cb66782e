"""What a tracer hands over: the operators that some code ran, with symbolic sizes. It knows no framework's types."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["real", "integer", "boolean", "other"]
"""The last is what the language has no values for: complex numbers, and integers that may have wrapped round."""
Symbolic = Any
"""A number, or the tracer's expression in its own symbols."""


class Unreadable(Exception):
    """Code that has no index notation here. The message completes "it cannot be read:"."""

    def __init__(self, cause: str, place: str = "", *, is_raised: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.place = cause, place
        self.is_raised = is_raised
        """Whether the code raised, as it may do for real tensors of these sizes too."""

    def __str__(self) -> str:
        return f"{self.cause} at {self.place}" if self.place else self.cause


class Value(int):
    """The number of a tensor."""


class Layout(NamedTuple):
    shape: tuple[Symbolic, ...]
    kind: Kind
    dtype: str


class Step(NamedTuple):
    """One operator. Only `copy_` writes; its `aliases` are the operands that lie in the memory written to."""

    operator: str
    operands: tuple[Any, ...]
    """The first argument, if there is one."""
    options: dict[str, Any]
    """The others, by torch's names."""
    results: list[Value]
    place: str
    is_view: bool = False
    part_of: str = ""
    """The operator that the code called, if this is only a part of it."""


class Source(NamedTuple):
    """A tensor that no step made."""

    name: str
    role: Literal["input", "data", "cotangent", "local"]
    """A local one is the code's own: a random draw, fresh memory, or a tensor that it holds."""
    values: list[float] | None = None
    """All entries of a small constant."""
    eps: float = 0.0
    """How coarsely those were rounded."""
    negatives: tuple[int, ...] = ()
    """Up to two of the negative values that the example has among integers."""


class Guard(NamedTuple):
    """A test on sizes that took the code along its path."""

    test: Symbolic
    place: str
    is_fit: bool
    """Whether an operator of the forward pass made it, to fit its operands together."""


@dataclass
class Program:
    symbols: dict[Symbolic, str] = field(default_factory=dict)
    """The name of each size."""
    guards: list[Guard] = field(default_factory=list)
    tensors: list[Layout] = field(default_factory=list)
    names: dict[Value, str] = field(default_factory=dict)
    """Those of the code's variables."""
    sources: dict[Value, Source] = field(default_factory=dict)
    scalars: dict[Symbolic, Value] = field(default_factory=dict)
    """The numbers that the code took out of tensors."""
    forward: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    cotangents: list[Value] = field(default_factory=list)
    backward: list[Step] = field(default_factory=list)
    gradients: dict[Value, Value | None] = field(default_factory=dict)
    """By input."""
    is_second_order: bool = False
    """Whether the outputs are gradients themselves."""
    has_own_rule: bool = False
    """Whether autograd may give something other than the derivative: by a hand-written backward pass, or a hook."""
    error: Unreadable | None = None
    """What ended the run early."""
    is_asking: bool = False
    """Whether that was a test of values for which it had no answer."""
    is_rejected: bool = False
    """Whether it was the forward pass's own `raise`, on the last answer."""


def values_in(*arguments: Any) -> list[Value]:
    nested = (values_in(*each) if isinstance(each, list | tuple) else [each] for each in arguments)
    return [each for part in nested for each in part if isinstance(each, Value)]
