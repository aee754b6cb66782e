"""Exit statuses."""

from collections.abc import Iterable
from enum import IntEnum


class Status(IntEnum):
    HOLDS = 0
    WRONG = 1
    BAD_INPUT = 2
    UNSURE = 3


def status_of_claims(statuses: Iterable[str]) -> Status:
    seen = set(statuses)
    return Status.WRONG if "refuted" in seen else Status.UNSURE if "undecided" in seen else Status.HOLDS
