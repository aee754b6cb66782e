"""A `torch.library` custom op with a registered backward."""

import torch


@torch.library.custom_op("downstream::softcap", mutates_args=())
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * (x / cap).tanh()


def save(ctx, inputs, output):
    x, ctx.cap = inputs
    ctx.save_for_backward(x)


def backward(ctx, dy):
    (x,) = ctx.saved_tensors
    return dy * (1 - (x / ctx.cap).tanh().square()), None


softcap.register_autograd(backward, setup_context=save)
