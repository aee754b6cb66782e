"""A small language model with three kinds of custom op. A fault can be planted in any one use of each."""

import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, is_faulty):
        scale = x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        ctx.is_faulty = is_faulty
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight, scale = ctx.saved_tensors
        unit, pulled = x * scale, dy.float() * weight
        along = 0 if ctx.is_faulty else unit * (pulled * unit).mean(-1, keepdim=True)
        return scale * (pulled - along), (dy * unit).flatten(0, -2).sum(0), None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(a, b, is_faulty):
        return (F.silu(a.float()) * b).to(a.dtype)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.is_faulty = inputs[2]

    @staticmethod
    def backward(ctx, dy):
        a, b = (x.float() for x in ctx.saved_tensors)
        gate = a.sigmoid()
        return dy * b * gate * (1 if ctx.is_faulty else 1 + a * (1 - gate)), dy * a * gate, None


@torch.library.custom_op("audited::softcap", mutates_args=())
def softcap(x: torch.Tensor, *, is_faulty: bool) -> torch.Tensor:
    return (2 * (x.float() / 2).tanh()).to(x.dtype)


def keep(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(*inputs)
    ctx.is_faulty = keyword_only_inputs["is_faulty"]


def softcap_backward(ctx, dy):
    return dy / (ctx.saved_tensors[0].float() / (1 if ctx.is_faulty else 2)).cosh().square()


softcap.register_autograd(softcap_backward, setup_context=keep)
softcap.register_fake(lambda x, is_faulty: torch.empty_like(x))
rms_norm = RMSNorm.apply  # Bound before any audit begins.


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.is_faulty = nn.Parameter(1 + torch.randn(width) / 8), False

    def forward(self, x):
        return rms_norm(x, self.weight, self.is_faulty)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project, self.is_faulty = nn.Linear(width, 3 * width), False

    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        return softcap(q @ k.mT, is_faulty=self.is_faulty).softmax(-1) @ v


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.is_faulty = nn.Linear(width, 4 * width), nn.Linear(2 * width, width), False

    def forward(self, x):
        return self.down(SwiGLU.apply(*self.up(x).chunk(2, -1), self.is_faulty))


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.attention, self.mlp = Norm(width), Attention(width), MLP(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.dropout(self.mlp(x))


class Model(nn.Module):
    def __init__(self, depth, width, dropout):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, width), nn.Linear(width, 32)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.run = lambda block, x: block(x)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.run(block, x)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens.roll(-1, 1).flatten())


FAULTS = {"blocks.1.norm": "RMSNorm", "blocks.4.attention": "audited::softcap", "blocks.3.mlp": "SwiGLU"}


def built(*faulty, dtype=torch.float32, depth=6, width=20, tokens=(3, 16), dropout=0.0):
    """The model, wrong in the named modules, and a batch."""
    torch.manual_seed(0)
    model = Model(depth, width, dropout).to(dtype)
    for path in faulty:
        model.get_submodule(path).is_faulty = True
    return model, torch.randint(32, tokens)
