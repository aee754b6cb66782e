"""A Triton kernel pair: silu(gate) * value."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def forward_kernel(gate_at, value_at, y_at, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    gate = tl.load(gate_at + offsets, mask=inside).to(tl.float32)
    value = tl.load(value_at + offsets, mask=inside).to(tl.float32)
    tl.store(y_at + offsets, gate * tl.sigmoid(gate) * value, mask=inside)


@triton.jit
def backward_kernel(dy_at, gate_at, value_at, dgate_at, dvalue_at, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    dy = tl.load(dy_at + offsets, mask=inside).to(tl.float32)
    gate = tl.load(gate_at + offsets, mask=inside).to(tl.float32)
    value = tl.load(value_at + offsets, mask=inside).to(tl.float32)
    opening = tl.sigmoid(gate)
    tl.store(dgate_at + offsets, dy * value * opening * (1 + gate * (1 - opening)), mask=inside)
    tl.store(dvalue_at + offsets, dy * gate * opening, mask=inside)


def launch(kernel, *tensors):
    size = tensors[0].numel()
    kernel[(triton.cdiv(size, BLOCK),)](*tensors, size, BLOCK=BLOCK)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, value):
        gate, value = gate.contiguous(), value.contiguous()
        ctx.save_for_backward(gate, value)
        y = torch.empty_like(gate)
        launch(forward_kernel, gate, value, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, value = ctx.saved_tensors
        dgate, dvalue = torch.empty_like(gate), torch.empty_like(value)
        launch(backward_kernel, dy.contiguous(), gate, value, dgate, dvalue)
        return dgate, dvalue
