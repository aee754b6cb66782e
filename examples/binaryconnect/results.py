"""What an experiment measured, and its JSON file. The report is made from this alone."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from .idx import DataError
from .network import Mode
from .training import Settings

FILE_NAME = "results.json"
HISTOGRAM_BINS = 40


@dataclass(frozen=True)
class Trial:
    """A run of the search for a mode's boost. Its error is None if it diverged."""

    mode: Mode
    boost: float
    validation_error: float | None


@dataclass(frozen=True)
class Histogram:
    """Counts in equal bins from -limit to +limit."""

    limit: float
    counts: list[int]


@dataclass(frozen=True)
class Run:
    """Errors are percentages. The test error and the histograms, one for each layer, are of the best epoch."""

    mode: Mode
    seed: int
    boost: float
    loss: list[float]
    validation_error: list[float]
    test_error: float
    histograms: list[Histogram]
    cpu_seconds: float


@dataclass(frozen=True)
class Results:
    data_set: str
    notes: list[str]
    train_images: int
    validation_images: int
    test_images: int
    widths: list[int]
    settings: Settings
    trials: list[Trial] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    def by_mode(self) -> dict[Mode, list[Run]]:
        return {mode: runs for mode in Mode if (runs := [run for run in self.runs if run.mode is mode])}

    def save(self, folder: Path) -> None:
        draft = folder / f"{FILE_NAME}.part"
        draft.write_text(json.dumps(asdict(self)) + "\n", encoding="utf-8")
        draft.replace(folder / FILE_NAME)

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            saved = json.loads(path.read_bytes())
            saved["settings"] = Settings(**saved["settings"])
            saved["trials"] = [Trial(**trial | {"mode": Mode(trial["mode"])}) for trial in saved["trials"]]
            saved["runs"] = [
                Run(**run | {"mode": Mode(run["mode"]), "histograms": [Histogram(**h) for h in run["histograms"]]})
                for run in saved["runs"]
            ]
            return cls(**saved)
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{path} does not hold results: {type(error).__name__}: {error}") from None
