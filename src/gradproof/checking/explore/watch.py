"""What goes on beside a search: progress on a terminal, and whether `torch.compile` gives up."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradproof.checking.explore.trials import FAILED, Trial


@contextmanager
def progress(layer: str) -> Iterator[Callable[[Trial], None]]:
    """Gives a function to call after each trial. Off a terminal, nothing is written."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task, outcomes = display.add_task(f"exploring {layer}"), list[str]()

        def tick(trial: Trial) -> None:
            outcomes.append(trial.outcome)
            sizes = "".join(f", {name}={size}" for name, size in trial.draw.lengths.items())
            doing = "shrinking a failure of" if FAILED in outcomes else "exploring"
            display.update(task, description=f"{doing} {layer}: draw {len(outcomes)}{sizes}")

        yield tick


class CompileWatch(logging.Filter):
    """Notes the warning with which the compiler stops compiling a function. It has no other signal for that."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = 0
        self.gave_up_at: int | None = None
        self._logger = logging.getLogger("torch._dynamo.convert_frame")

    def __enter__(self) -> "CompileWatch":
        self._logger.addFilter(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if self.gave_up_at is None and ("recompile_limit" in message or "WON'T CONVERT" in message):
            self.gave_up_at = self.draws + 1
        return True

    @property
    def not_checked(self) -> dict[str, str]:
        if self.gave_up_at is None:
            return {}
        why = "torch.compile fell back to eager; raise torch._dynamo.config.recompile_limit, or list fewer sizes"
        return {f"the compiled code, from draw {self.gave_up_at} on": why}
