"""Bringing a project's generated files in line with its formulas, and losing none of a user's work."""

import os
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..generated import MARK, MEASURED, is_generated, require_ours, write_all
from ..symbolic.derivation import Derivation
from . import seals
from .reports import MARKDOWN_INDEX, compared_reports, is_listed, other_reports
from .sources import derive_all, passed_over

_PACKAGE = f'"""{MARK}, one module for each formula. Do not edit."""\n'


@dataclass(frozen=True)
class Outcome:
    derivations: list[Derivation]
    changed: list[Path]
    """Files that were missing or differed: now written, unless only checked."""
    obsolete: list[Path]
    """Generated files whose formula is gone: now removed, unless only checked."""
    notes: list[tuple[Path, str]]
    """Files that were passed over, left alone or copied aside, each with the reason."""


def build(derivations: Path, reference: Path, reports: Path, *, check: bool = False) -> Outcome:
    """Nothing is written if any formula is bad, or if a file that gradproof did not generate is in the way."""
    derived = derive_all(derivations)
    modules = {f"{each.name}.py": each.source("numpy") for each in derived}
    if not (reference / "__init__.py").exists() or is_generated(reference / "__init__.py"):
        modules["__init__.py"] = _PACKAGE
    pages = compared_reports(derived) | ({} if check else other_reports(derived))
    wanted = [
        (folder, name, text)
        for folder, texts in ((reference, modules), (reports, pages))
        for name, text in texts.items()
    ]
    files = {folder / name: seals.sealed(name, text) for folder, name, text in wanted}
    require_ours(list(files))

    # By path, the name that a seal covers.
    existing = {path: path.name for path in reference.glob("*.py")}
    existing |= {path: path.relative_to(reports).as_posix() for path in reports.glob("*.md" if check else "**/*")}
    found = {
        path: seals.read(path)
        for path in sorted(existing)
        if is_generated(path) and not path.is_relative_to(reports / MEASURED)
    }
    intact = {path for path, text in found.items() if seals.is_intact(existing[path], text)}
    changed = [path for path, text in files.items() if not path.exists() or seals.read(path) != text]
    edited = [path for path in changed if path in found and seals.has_seal(found[path]) and path not in intact]
    # An intact file that the last build did not list was copied from another project.
    index = found.get(reports / MARKDOWN_INDEX, "")
    obsolete = [path for path in found if path not in files and path in intact and is_listed(path, index)]

    notes = list(passed_over(derivations))
    why = "left alone: no formula gives it, and it may have been copied or edited. Delete it if it is not needed."
    notes += [(path, why) for path in found if path not in files and path not in obsolete]
    if not check:
        notes += [(path, f"it had been edited. That version is now {_copy_aside(path)}.") for path in edited]
        write_all({path: files[path] for path in changed})
        for path in obsolete:
            path.unlink()
    return Outcome(derived, changed, obsolete, notes)


def _copy_aside(path: Path) -> Path:
    copies = (path.with_name(f"{path.name}.edited{f'-{n}' * (n > 1)}") for n in count(1))
    return Path(shutil.copy2(path, next(copy for copy in copies if not os.path.lexists(copy))))
