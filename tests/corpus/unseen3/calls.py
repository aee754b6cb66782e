"""Ways of calling a layer. Each returns the gradients of the arguments that require one."""

import torch


def noise(like):
    """A cotangent that is the same, and exact, in every dtype."""
    draw = torch.Generator().manual_seed(like.numel())
    return (torch.randn(like.shape, generator=draw) * 16).round().div(16).to(like.dtype)


def pull_back(out, args, cotangent=noise, **options):
    out = [y for y in (out if isinstance(out, tuple) else (out,)) if y.requires_grad]
    varied = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    if not out:
        return tuple(torch.zeros_like(x) for x in varied)
    return torch.autograd.grad(out, varied, [cotangent(y) for y in out], materialize_grads=True, **options)


def once(layer, args):
    return pull_back(layer(*args), args)


def summed(layer, args):
    """The cotangent is one element, expanded."""
    return pull_back(layer(*args).sum(), args, torch.ones_like)


def concatenated(layer, args):
    """The cotangent is a slice of a wider tensor."""
    out = layer(*args)
    return pull_back(torch.cat([out, torch.zeros_like(out)], -1), args)


def twice(layer, args):
    out = layer(*args)
    pull_back(out, args, retain_graph=True)
    return pull_back(out, args)


def after_exp(layer, args):
    """The first argument comes from an operation that saves its output."""
    return pull_back(layer(args[0].exp(), *args[1:]), args)


def second_order(layer, args):
    grads = pull_back(layer(*args), args, torch.ones_like, create_graph=True)
    return pull_back(grads, args)


def on_dirty_memory(layer, args):
    """Deterministic mode fills `torch.empty` with NaN. The public switch would spend seconds importing Inductor."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        return once(layer, args)
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=warn_only)
