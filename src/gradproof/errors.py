"""The exceptions that users see."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gradproof.results import Result


class UsageError(ValueError):
    """A call or command that cannot be carried out as given."""


class FormulaWarning(UserWarning):
    """A formula that is valid, but may not be what its author wants."""


class SlowFormulaWarning(FormulaWarning):
    """A formula that is valid, but may take long to derive."""


@dataclass(frozen=True)
class Place:
    """A position in formula text. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    text: str
    """The whole line."""


class FormulaError(ValueError):
    """Formula text that cannot be read: says where, what, and what to do."""

    def __init__(self, cause: str, place: Place, hint: str = "") -> None:
        super().__init__(cause, place, hint)
        self.cause, self.place, self.hint = cause, place, hint

    def __str__(self) -> str:
        place = self.place
        lines = [f"{place.file}:{place.line}:{place.column}: {self.cause}"]
        if place.text.strip():
            start = max(0, place.column - 60)
            excerpt = "".join(c if c.isprintable() else " " for c in place.text[start : start + 110])
            lines += [f"    {excerpt.rstrip()}", f"    {' ' * (place.column - 1 - start)}^"]
        return "\n".join([*lines, self.hint] if self.hint else lines)


@contextmanager
def explained(layer: str, foreseen: type[Exception] = UsageError) -> Iterator[None]:
    """Something unforeseen that stops gradproof's own code is no verdict on the layer."""
    try:
        yield
    except (UsageError, FormulaError, foreseen):
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:200]
        stopped = f"its own code stopped with {type(error).__name__}: {first_line}"
        raise UsageError(f"gradproof cannot check {layer} with these arguments: {stopped}") from error


class _NotPassed(AssertionError):
    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result


class GradientError(_NotPassed):
    """A gradient or a forward value is wrong. `.result` has the findings."""


class Inconclusive(_NotPassed):
    """The evidence is too weak for a verdict. The message says what would settle it; `.result` has the findings."""
