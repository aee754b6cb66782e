"""The files of reports/."""

from collections.abc import Sequence

from ..symbolic.derivation import Derivation


def compared_reports(derivations: Sequence[Derivation]) -> dict[str, str]:
    """By path within reports/: the files that are the same on every machine, which `build --check` compares."""
    return {}


def other_reports(derivations: Sequence[Derivation]) -> dict[str, str]:
    """By path within reports/: the files that `build --check` leaves alone."""
    return {}
