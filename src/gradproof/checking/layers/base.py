"""What the sources of truth need of a layer, whatever its framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

import torch

from gradproof.checking.numerics.precision import Precision
from gradproof.checking.numerics.tensors import Cotangents, Tensors

Kind = Literal["forward", "gradient", "tangent"]
"""A quantity of a layer. Its seeds are nothing, a cotangent for each output, or a tangent for each variable."""
Where = Literal["terms", "results", "products"]
"""The terms that are linear in the seeds; the arguments and every result; or the operands of matrix products."""


class LayerError(Exception):
    """The layer raised. The original exception is the `__cause__`."""

    def __init__(self, stage: str, error: Exception) -> None:
        first_line = next(iter(str(error).strip().splitlines()), "")
        super().__init__(f"{stage} raised {type(error).__name__}" + (f": {first_line[:200]}" if first_line else ""))
        self.stage, self.error = stage, error


class NoForwardMode(NotImplementedError):
    """The layer has none by design, so it is not at fault."""

    def __init__(self) -> None:
        super().__init__("a custom_vjp has no forward mode")


class Bridge(ABC):
    """A function of another framework, made to take and give tensors under autograd."""

    __wrapped__: Callable[..., Any]
    omitted: dict[str, str]
    """The arrays that it holds and whose gradient is not checked, each with the reason."""
    is_shown: bool
    """Whether a recorded pass shows all its arithmetic, though as torch's operators, which round a little otherwise."""

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def reference(self, function: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> "Bridge":
        """Another function of its framework, to be run in float64 beside a call in these dtypes."""

    @abstractmethod
    def running(self, variant: str) -> AbstractContextManager[None]:
        """Within this, it is called in a way that a probe names."""

    @abstractmethod
    def has_dtype(self, dtype: torch.dtype) -> bool:
        """Whether its framework, as the user has set it up, makes arrays of this dtype."""

    @abstractmethod
    def dtype(self, dtype: torch.dtype) -> Any:
        """As its framework has it."""

    @abstractmethod
    def literal(self, numbers: str, dtype: torch.dtype) -> str:
        """The source text of an array."""


class Noise(NamedTuple):
    """Simulated rounding: values change by up to `amplitude` of their size, in a pattern that the seed fixes."""

    where: Where
    amplitude: float
    seed: int
    exact_in: torch.dtype | None = None
    """Values that this dtype holds exactly are left alone, as true rounding leaves them."""
    still: frozenset[int] = frozenset()
    """Variables that are left alone."""
    accumulates: bool = False
    """Whether a long sum is rounded at each addition, and not only at the end."""


class Layer(Protocol):
    """A pure function from real tensors to real tensors, at a point. Its methods raise only `LayerError`."""

    @property
    def point(self) -> Tensors:
        """The values of its variables."""

    @property
    def has_steps(self) -> bool:
        """Whether it may compare or round values, and so be a staircase."""

    @property
    def is_pinned(self) -> bool:
        """Whether, at its own point, it takes the side of each kink that another layer took."""

    def evaluate(
        self,
        kind: Kind,
        seeds: Cotangents = (),
        point: Tensors | None = None,
        noise: Noise | None = None,
        draw: int = 0,
    ) -> Tensors:
        """The outputs, the gradients or the tangents. Calls with the same `draw` see the same random numbers.

        Seeds and point are rounded to the layer's dtypes. The results stay valid until the next call.
        """

    def precisions(self, kind: Kind, seeds: Cotangents) -> tuple[list[Precision], Precision]:
        """For each result, the formats that are seen on the way to it; and the coarsest seen anywhere."""

    def at(self, point: Tensors) -> "Layer":
        """The same layer at another point."""

    def replay(self, results: Tensors | None = None) -> "Layer | None":
        """The forward pass in float64, differentiated by the framework. None if any of its arithmetic is hidden.

        With `results`, also None unless the run that was recorded gave exactly those. The amplitude of noise is then
        a multiple of the rounding that each operator really had.
        """

    def widened(self, dtype: torch.dtype) -> "Layer":
        """The same code, given its floating tensors in a wider dtype."""

    def backward_layer(self, cotangents: Cotangents) -> "Layer | None":
        """The layer whose outputs are the gradients of this one, if there is a way to look inside it."""
