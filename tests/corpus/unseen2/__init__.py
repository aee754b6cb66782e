"""A second set of thirty faulty layers and their twins, written without sight of the engine or the other sets.

Model-written and model-labelled. A fault whose `kind` starts with "dormant" does not show on the example arguments.
"""

from tests.corpus.unseen2 import activations, linear, losses, norms  # noqa: F401  (importing registers them)
from tests.corpus.unseen2.pairs import CASES

__all__ = ["CASES"]
