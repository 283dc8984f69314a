"""Chooses each token's experts, and their weights. Among equal scores the lower index wins."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Routing:
    experts: int  # that are routed to
    top_k: int
    sigmoid: bool = False  # else the weights are a softmax
    renormalized: bool = False  # the chosen experts' weights sum to 1
    scale: float = 1.0
    groups: int = 1  # experts come from the `top_groups` best: by a group's best two with a sigmoid, else by its best
    top_groups: int = 1
    correction_bias: Tensor | None = None  # float32 [experts]; added to the sigmoid, for the choice alone
    expert_scales: Tensor | None = None  # float32 [experts]
    shared: int = 0  # experts after the routed ones, which every token uses
    gated_shared: bool = False  # their weight is the sigmoid of one more logit, and not 1
    weighs_inputs: bool = False  # a weight multiplies its expert's input, and not its result


def route_reference(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Gives the experts and their float32 weights, both [tokens, top_k + shared]."""
    scores = routed = logits[:, : routing.experts].float()
    if routing.correction_bias is not None:
        scores = routed.sigmoid() + routing.correction_bias
    if routing.groups > 1:
        grouped = scores.unflatten(1, (routing.groups, -1))
        merits = grouped.topk(2 if routing.sigmoid else 1).values.sum(2)
        losers = merits.argsort(descending=True, stable=True)[:, routing.top_groups :]
        scores = grouped.scatter(1, losers[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    ids = scores.argsort(descending=True, stable=True)[:, : routing.top_k]
    weights = (routed.sigmoid() if routing.sigmoid else routed.softmax(1)).gather(1, ids)
    if routing.renormalized:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= routing.scale if routing.expert_scales is None else routing.scale * routing.expert_scales[ids]
    shared = routing.experts + torch.arange(routing.shared, device=ids.device).expand(len(ids), -1)
    gates = logits[:, routing.experts, None].float().sigmoid() if routing.gated_shared else weights.new_ones(1)
    return torch.cat([ids, shared], 1), torch.cat([weights, gates.expand_as(shared)], 1)
