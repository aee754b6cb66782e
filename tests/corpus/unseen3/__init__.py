"""Twenty-four faulty layers and their twins, after public bug reports, written without sight of the engine.

Model-written and model-labelled. Each `kind` ends with the issue or pull request that the fault is modelled on, as
read in a search excerpt; the layers are small stand-ins, not the reported code. A fault whose `kind` starts with
"dormant" does not show in one plain backward pass on the example arguments.
"""

from tests.corpus.unseen3 import attention, blocks, losses, pooling, reductions, sequences  # noqa: F401  (registering)
from tests.corpus.unseen3.pairs import CASES

__all__ = ["CASES"]
