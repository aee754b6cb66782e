"""Thirty faulty layers, each beside a correct twin, written without sight of the engine.

Model-written and model-labelled. A fault whose `kind` starts with "dormant" does not show on the example arguments.
"""

from tests.corpus.unseen import attention, gates, losses, scans, windows  # noqa: F401  (importing registers them)
from tests.corpus.unseen.pairs import CASES

__all__ = ["CASES"]
