"""The report: a Markdown page and two figures."""

import re
import statistics
from pathlib import Path

import jinja2

from . import plots
from .results import Results, Run
from .training import CALIBRATION_IMAGES


def write(results: Results, folder: Path) -> Path:
    """Returns the path of the page."""
    text = markdown(results)
    plots.save(plots.learning_curves(results), folder / "curves.svg")
    plots.save(plots.weight_histograms(results), folder / "weights.svg")
    page = folder / "report.md"
    page.write_text(text, encoding="utf-8")
    return page


def markdown(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        text=plain_text,
        mean=statistics.fmean,
        stdev=statistics.stdev,
        best_epoch=best_epoch,
        show=format,
    )
    modes = results.by_mode()
    return environment.get_template("report.md.jinja").render(
        results=results,
        settings=results.settings,
        modes=modes,
        errors={mode: [run.test_error for run in runs] for mode, runs in modes.items()},
        calibration_images=min(CALIBRATION_IMAGES, results.train_images),
    )


def best_epoch(run: Run) -> int:
    return run.validation_error.index(min(run.validation_error)) + 1


def plain_text(text: str) -> str:
    """One line in which Markdown and HTML find no markup."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]|^[-+=]", r"\\\g<0>", " ".join(text.split()))
