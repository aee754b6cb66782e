"""What goes on beside a search: progress on a terminal, and whether `torch.compile` gives up."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from gradproof.checking.explore.trials import FAILED, Trial
from gradproof.terminal import progress

FELL_BACK = "torch.compile fell back to eager; raise torch._dynamo.config.recompile_limit, or list fewer sizes"


@contextmanager
def watching(layer: str, not_checked: dict[str, str]) -> Iterator[Callable[[Trial], None]]:
    """Gives a function to call after each trial. If the compiler gives up, that is entered in `not_checked`."""
    outcomes, logger = Counter[str](), logging.getLogger("torch._dynamo.convert_frame")

    def tick(trial: Trial) -> None:
        outcomes[trial.outcome] += 1
        doing = "shrinking a failure of" if outcomes[FAILED] else "exploring"
        show(f"{doing} {layer}: draw {outcomes.total()}  {trial.draw}")

    def note(record: logging.LogRecord) -> bool:  # A warning is the compiler's only signal.
        if not not_checked and any(sign in record.getMessage() for sign in ("recompile_limit", "WON'T CONVERT")):
            not_checked[f"the compiled code, from draw {outcomes.total() + 1} on"] = FELL_BACK
        return True

    with progress() as show, ExitStack() as stack:
        logger.addFilter(note)
        stack.callback(logger.removeFilter, note)
        yield tick
