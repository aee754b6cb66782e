"""What a judge has to know of a layer that spans processes: whose copy it is shown, and what else the ranks did."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


class Breakdown(Exception):
    """The ranks did not get through a pass together. That is a failure, whichever pass it was."""

    def __init__(self, stage: str, summary: str, detail: str) -> None:
        super().__init__(detail)
        self.stage, self.summary = stage, summary
        self.is_final = False
        """Whether the ranks stay stopped, so that each further call gets this too."""


@dataclass
class Replicas:
    """Where each rank holds the whole of a result, a layer returns the copy of one and notes who has another."""

    shown: int = 0
    ranks: int = 0
    """How many it has, once such a layer has been called."""
    defers: bool = False
    """Whether an asynchronous collective is to deliver only when it is waited for."""
    apart: set[int] = field(default_factory=set)
    """The ranks whose copy has differed from that of rank 0, if only in its last bit."""
    breakdown: Breakdown | None = None
    """The first. It stands even if it came in a call whose errors are otherwise passed over."""
    probe: str | None = None
    """The probe that is running, or that was at the breakdown."""
    not_checked: dict[str, str] = field(default_factory=dict)

    def isolate(self, seed: int, undo: list[Callable[[], object]]) -> None:
        _judged.append(self)
        undo.append(_judged.pop)

    @contextmanager
    def showing(self, rank: int) -> Iterator[None]:
        """For the forward passes within this, and their backward passes."""
        usual, self.shown = self.shown, rank
        try:
            yield
        finally:
            self.shown = usual


@dataclass
class Habits:
    """How the ranks came by their gradients, which the driver's graph does not show. Its node has this as `habits`."""

    adds_itself: bool = False
    """Whether the backward pass has a `main_grad`, or sets a `.grad` itself."""
    reentered: list[object] = field(default_factory=list)
    """The tensors that got theirs from a backward pass inside the backward pass."""


def habits_of(nodes: Iterable[object]) -> list[Habits]:
    return [found for node in nodes if isinstance(found := getattr(node, "habits", None), Habits)]


_judged: list[Replicas] = []
"""Not a context variable, since a backward pass may run on another thread."""


def replicas() -> Replicas:
    """Those of the judgement under way. Outside one, rank 0 is shown and the notes are lost."""
    return _judged[-1] if _judged else Replicas()
