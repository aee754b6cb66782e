"""Twenty-two more faulty layers and their twins, after public bug reports, written without sight of the engine.

Model-written and model-labelled. Each `kind` ends with the issue or pull request that the fault is modelled on, as
read in a search excerpt; the layers are small stand-ins, not the reported code. "Cause inferred" marks an excerpt that
did not spell out the cause. A fault whose `kind` starts with "dormant" does not show in one backward pass with a
random cotangent on the example arguments, and neither does the one of second order.
"""

from tests.corpus.unseen5 import attention, blocks, geometry, indexing, norms, training  # noqa: F401  (registering)
from tests.corpus.unseen5.pairs import CASES

__all__ = ["CASES"]
