"""Twenty more faulty layers and their twins, after public bug reports, written without sight of the engine.

Model-written and model-labelled. Each `kind` ends with the issue or pull request that the fault is modelled on, as
read in a search excerpt; the layers are small stand-ins, not the reported code. "Cause inferred" marks an excerpt that
gave only the symptom. A fault whose `kind` starts with "dormant" does not show in one plain backward pass on the
example arguments; one that starts with "memory" shows there only if fresh memory is not zero.
"""

from tests.corpus.unseen4 import activations, blocks, lookups, norms, sequences  # noqa: F401  (registering)
from tests.corpus.unseen4.pairs import CASES

__all__ = ["CASES"]
