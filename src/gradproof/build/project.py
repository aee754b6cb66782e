"""Bringing a project's generated files in line with its formulas."""

import keyword
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from ..catalogue import SUFFIX
from ..errors import FormulaError, UsageError
from ..generated import MARK, MEASURED, is_generated, require_ours, write_all
from ..symbolic.derivation import Derivation, derive
from .reports import compared_reports, other_reports

_PACKAGE = f'"""{MARK}: NumPy forward and backward passes, one module for each formula. Do not edit."""\n'


@dataclass(frozen=True)
class Outcome:
    derivations: list[Derivation]
    changed: list[Path]
    """Files that were missing or differed: now written, unless only checked."""
    obsolete: list[Path]
    """Generated files whose formula is gone: now removed, unless only checked."""


def build(derivations: Path, reference: Path, reports: Path, *, check: bool = False) -> Outcome:
    """Nothing is written if any formula is bad, or if a file that gradproof did not generate is in the way."""
    derived = _derive_all(derivations)
    files = {reference / f"{each.name}.py": each.source("numpy") for each in derived}
    package = reference / "__init__.py"
    if not package.exists() or is_generated(package):
        files[package] = _PACKAGE
    files |= {reports / name: text for name, text in compared_reports(derived).items()}
    existing = [*reference.glob("*.py"), *reports.glob("*.md" if check else "**/*")]
    if not check:
        files |= {reports / name: text for name, text in other_reports(derived).items()}
    require_ours(list(files))

    # Read as text, so that a checkout with CRLF line ends is not stale.
    changed = [
        path for path, text in files.items() if not path.exists() or path.read_text("utf-8-sig", "replace") != text
    ]
    kept = {*files, *(reports / MEASURED).glob("**/*")}
    obsolete = sorted(path for path in existing if path not in kept and is_generated(path))
    if not check:
        write_all({path: files[path] for path in changed})
        for path in obsolete:
            path.unlink()
    return Outcome(derived, changed, obsolete)


def _derive_all(folder: Path) -> list[Derivation]:
    # Editors and archivers leave hidden copies, such as ._batchnorm.grad.
    paths = [path for path in folder.glob("*") if path.suffix.lower() == SUFFIX and not path.name.startswith(".")]
    if not paths:
        raise UsageError(f"there is no {SUFFIX} file in {folder}/. Run this in the folder that holds {folder.name}/.")
    derived, errors = [], list[Exception]()
    modules: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: path.stem):
        name = path.stem
        twin = modules.setdefault(name.casefold(), path)
        try:
            if (
                not name.isidentifier()
                or keyword.iskeyword(name)
                or name[0] == "_"
                or not unicodedata.is_normalized("NFKC", name)
            ):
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
