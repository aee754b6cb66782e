"""Twenty correct layers with hand-written backward passes, each with a subtly faulty sibling.

Model-written and model-labelled, without sight of the engine and with no regard to what a prover might handle.
"NAME" is faulty and "NAME/fixed" is correct. A fault whose `kind` starts with "dormant" seldom or never shows on the
example arguments. Every layer comes with a plain PyTorch version, by which autograd can confirm its label.
"""

from tests.corpus.unread import activations, attention, linear, losses, norms, windows  # noqa: F401  (registering)
from tests.corpus.unread.pairs import CASES

__all__ = ["CASES"]
