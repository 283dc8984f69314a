"""The recurrence of the gated delta net and of Mamba-2. For each head, with S as [value size, key size]:

    delta rule:  S = decay * S;  S += beta * (v - S k) k^T;  out = S q      (q and k normalized)
    Mamba-2:     S = decay * S + dt * v k^T;                 out = S q + skip * v

where dt = softplus(input + dt_bias), decay = exp(-decay_rate * dt), and q, k and v come through a short
causal convolution and SiLU. The kernels work in chunks, and the reference token by token.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.ops.recurrent.plan import CHUNK, CONV_WIDTH, SLAB_BYTES, RecurrentShape, StateCache, ring_width

FACTOR_BYTES = 1280  # `Factors` of the kernels


@dataclass(frozen=True)
class Recurrence:
    conv: Tensor  # [CONV_WIDTH, convolved channels]
    conv_bias: Tensor | None
    decay_rate: Tensor  # float32 [heads], like the next two
    dt_bias: Tensor
    skip: Tensor | None  # Mamba-2's
    dt_limit: tuple[float, float]


def recur(x: Tensor, weights: Recurrence, cache: StateCache, batch: Batch) -> Tensor:
    """Takes [tokens, channels], and gives [tokens, heads * value size]."""
    shape, plan = cache.shape, cache.plan
    if not plan.on_kernels:
        return recur_reference(x, weights, cache, batch)
    rows, chunk_rows = batch.shared[plan]
    out = x.new_empty(len(x), shape.heads, shape.value_size)
    convolved = x.new_empty(len(chunk_rows) - 1, CHUNK, shape.conv_channels)
    factors = x.new_empty(len(convolved), shape.heads, FACTOR_BYTES, dtype=torch.uint8)
    kernels().recur(
        *(out, x, rows, chunk_rows, cache.pool, cache.page_table, cache.first_slab),
        *(plan.ring, ring_width(plan.ring, x.itemsize), convolved, factors, shape.key_heads, shape.key_size),
        *(weights.conv, weights.conv_bias, weights.decay_rate, weights.dt_bias, weights.skip, *weights.dt_limit),
    )
    return out.flatten(1)


def recur_reference(x: Tensor, weights: Recurrence, cache: StateCache, batch: Batch) -> Tensor:
    shape, ring_size = cache.shape, cache.plan.ring
    slabs = cache.pool.unflatten(2, (-1, SLAB_BYTES))
    index = cache.first_slab + torch.arange(shape.slabs(ring_size, x.itemsize), device=x.device)
    piece, within = index // slabs.shape[2], index % slabs.shape[2]
    out = x.new_empty(len(x), shape.heads * shape.value_size)
    for slot, token, committed, start, end, commit in batch.shared[cache.plan]:
        places = piece % len(slabs), cache.page_table[slot, piece // len(slabs)], within
        memory = slabs[places].flatten()
        stored = memory.view(torch.float32)[: out.shape[1] * shape.key_size].view(shape.heads, shape.value_size, -1)
        ring = memory[stored.nbytes :].view(x.dtype)[: ring_size * shape.channels].view(ring_size, -1)
        positions = torch.arange(committed - CONV_WIDTH + 1, end, device=x.device)
        earlier = positions[positions < start]
        inputs = torch.cat([ring[earlier % ring_size].where(earlier[:, None] >= 0, 0), x[token : token + end - start]])
        ring[positions[-ring_size:] % ring_size] = inputs[-ring_size:]
        state = stored.clone() if committed else torch.zeros_like(stored)
        tokens = zip(*token_inputs(inputs.float(), weights, shape), strict=True)
        for position, (q, k, v, decay, rate) in enumerate(tokens, committed):
            result = advance(state, q, k, v, decay, rate, weights.skip)
            if position >= start:
                out[token + position - start] = result.flatten()
            if position + 1 == commit:
                stored.copy_(state)
        slabs[places] = memory.view(-1, SLAB_BYTES)
    return out


def token_inputs(inputs: Tensor, weights: Recurrence, shape: RecurrentShape) -> list[Tensor]:
    """q, k, v, decay, and beta or dt, each [tokens, heads, size, 1]. The first inputs only feed the convolution."""
    convolved = (inputs[:, : shape.conv_channels].unfold(0, CONV_WIDTH, 1) * weights.conv.T).sum(2)
    convolved = F.silu(convolved if weights.conv_bias is None else convolved + weights.conv_bias)
    keys = shape.key_heads * shape.key_size
    qk = convolved[:, : 2 * keys].unflatten(1, (2, shape.key_heads, -1))
    gates = inputs[CONV_WIDTH - 1 :, shape.conv_channels :]
    rate = F.softplus(gates[:, : shape.heads] + weights.dt_bias).clamp(*weights.dt_limit)
    decay = torch.exp(-weights.decay_rate * rate)
    if shape.delta:
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
        qk[:, 0] *= shape.key_size**-0.5
        rate = gates[:, shape.heads : 2 * shape.heads].sigmoid()
    q, k = qk.repeat_interleave(shape.heads // shape.key_heads, 2).unbind(1)
    return [part.reshape(len(q), shape.heads, -1, 1) for part in (q, k, convolved[:, 2 * keys :], decay, rate)]


def advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, skip: Tensor | None) -> Tensor:
    state *= decay
    if skip is None:
        return state.addcmul_(rate * (v - state @ k), k.mT) @ q
    return state.addcmul_(rate * v, k.mT) @ q + skip[:, None, None] * v
