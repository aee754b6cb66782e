"""The files of derivations/: those that are built, and those that only look as if they would be."""

import difflib
import keyword
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..catalogue import SUFFIX
from ..errors import FormulaError, UsageError
from ..symbolic.derivation import Derivation, derive

_LEFTOVERS = ("._", ".#")
"""How the hidden copies of archivers and editors start."""


def derive_all(folder: Path) -> list[Derivation]:
    paths = [path for path in folder.glob("*") if _is_built(path, folder)]
    if not paths:
        hint = " ".join(f"{path}: {why}" for path, why in passed_over(folder))
        hint = hint or f"Run this in the folder that holds {folder.name}/."
        raise UsageError(f"there is no {SUFFIX} file in {folder}/. {hint}")
    derived, errors = [], list[Exception]()
    modules: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: path.stem):
        name = path.stem
        twin = modules.setdefault(name.casefold(), path)
        try:
            if not _can_name_a_module(name):
                raise UsageError(
                    f"{path}: {name!r} cannot be the name of a module. Use a letter, then letters, digits, _."
                )
            if twin != path:
                raise UsageError(f"{path}: its name differs from {twin.name} only in case. Rename one.")
            derived.append(derive(path))
        except (FormulaError, UsageError) as error:
            errors.append(error)
    if errors:
        raise ExceptionGroup("bad formulas", errors)
    return derived


def passed_over(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each file that seems to be a formula but is not built, and why it is not."""
    for path in sorted(folder.rglob("*")):
        if any(part.startswith(".") for part in path.relative_to(folder).parent.parts):
            continue  # a tool's own folder, such as .ipynb_checkpoints
        if path.is_dir() and path.is_symlink():
            yield path, f"not built, since it is a link to a folder. Put its formulas in {folder}/."
        elif path.is_file() and not _is_built(path, folder) and _looks_like_a_formula(path):
            if path.parent != folder:
                yield path, f"not built, since it is in a subfolder. Move it to {folder}/."
            else:
                yield path, f"not built, since its name is not NAME{SUFFIX}. Rename it."


def _is_built(path: Path, folder: Path) -> bool:
    return path.parent == folder and path.suffix.lower() == SUFFIX and not path.name.startswith(".")


def _looks_like_a_formula(path: Path) -> bool:
    suffixes = [suffix.strip("~ ") for suffix in Path(path.name.lower().lstrip(".")).suffixes]
    if path.name.startswith(_LEFTOVERS) or path.suffix in (".py", ".pyc", ".swp"):
        return False
    if difflib.get_close_matches(SUFFIX, suffixes, cutoff=0.8):
        return True
    with path.open("rb") as file:
        return path.suffix != ".md" and bool(re.search(rb"(?ms)\binput \w.*^\s*output \w[^\n]*=", file.read(16384)))


def _can_name_a_module(name: str) -> bool:
    is_plain = name.isidentifier() and not keyword.iskeyword(name) and name[0] != "_"
    return is_plain and unicodedata.is_normalized("NFKC", name)
