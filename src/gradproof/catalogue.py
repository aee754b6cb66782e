"""The formulas that ship with gradproof, and reading formula files."""

from importlib.resources import files
from pathlib import Path

from .errors import FormulaError, Place, UsageError

SUFFIX = ".grad"
MAX_FILE_BYTES = 400_000


def catalogue() -> dict[str, Path]:
    """Each formula's file, by name."""
    folder = Path(str(files("gradproof.derivations")))
    return {path.stem: path for path in sorted(folder.glob(f"*{SUFFIX}"), key=lambda path: path.stem)}


def read_formula(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise FormulaError(f"the file is larger than {MAX_FILE_BYTES:,} bytes", Place(str(path), 1, 1, ""))
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        lines = error.object[: error.start].split(b"\n")
        place = Place(str(path), len(lines), len(lines[-1]) + 1, "")
        raise FormulaError("the file is not UTF-8 text", place, "Save it as UTF-8.") from None


def summary(text: str) -> str:
    """The comment line that a formula starts with."""
    first = text.lstrip().splitlines()[:1]
    return first[0].lstrip("# \t").strip() if first and first[0].startswith("#") else ""
