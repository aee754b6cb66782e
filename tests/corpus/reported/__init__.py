"""Layers modelled on kinds of bug in public reports, each beside a twin. Model-written and model-labelled."""

from tests.corpus.reported import arguments, memory, transforms  # noqa: F401  (importing registers them)
from tests.corpus.reported.pairs import CASES

__all__ = ["CASES"]
