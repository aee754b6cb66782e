"""BinaryConnect (Courbariaux, Bengio and David, arXiv 1511.00363), trained with generated gradients.

The method is in `network`, and again in `torch_network`, written apart on PyTorch's autograd to check it.
"""
