"""Twenty more faulty layers and their twins, after public bug reports, written without sight of the engine.

Model-written and model-labelled. Each `kind` ends with the issue or pull request that the fault is modelled on, as
read in a search excerpt; the layers are small stand-ins, not the reported code. "Cause inferred" marks an excerpt that
did not spell out the cause, and "review" a fault that a review comment raised. A fault whose `kind` starts with
"dormant" does not show in one backward pass with a random cotangent on the example arguments.
"""

from tests.corpus.unseen6 import attention, elementwise, geometry, images, sequences, signals  # noqa: F401
from tests.corpus.unseen6.pairs import CASES

__all__ = ["CASES"]
