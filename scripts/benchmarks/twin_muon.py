"""Muon in PyTorch. torch.optim.Muon takes only matrices, and has no `renormalize`."""

import torch

from cnnlab import optim
from cnnlab.backends.types import NEWTON_SCHULZ


def newton_schulz(x: torch.Tensor, steps: int, dtype: torch.dtype) -> torch.Tensor:
    a, b, c = NEWTON_SCHULZ
    is_tall = x.shape[0] > x.shape[1]
    x = (x / (x.norm() + 1e-7)).to(dtype)
    x = x.T if is_tall else x
    for _ in range(steps):
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class TwinMuon(torch.optim.Optimizer):
    """`groups` hold the filters. Its param_groups also list those of `rest`, for a schedule."""

    def __init__(self, ours: optim.Muon, groups: list[dict], rest: torch.optim.Optimizer) -> None:
        super().__init__(groups, {})
        self.ours, self.rest, self.own_groups = ours, rest, self.param_groups
        self.param_groups, self.state = [*self.param_groups, *rest.param_groups], rest.state
        self.velocities: dict[torch.Tensor, torch.Tensor] = {}
        self.dtype: torch.dtype | None = None  # of Newton-Schulz, if not the weights' own
        self.newton_schulz = newton_schulz

    @torch.no_grad()
    def step(self) -> None:
        ours = self.ours
        for group, w in ((one, w) for one in self.own_groups for w in one["params"]):
            if w not in self.velocities:
                self.velocities[w] = torch.zeros_like(w)
            v = self.velocities[w].mul_(ours.momentum).add_(w.grad)
            x = w.grad.add(v, alpha=ours.momentum) if ours.nesterov else v
            # In this order of its axes, a channels_last tensor is a matrix already.
            filters = x.permute(0, 2, 3, 1)
            x = self.newton_schulz(filters.reshape(len(w), -1), ours.steps, self.dtype or w.dtype)
            if ours.renormalize:
                w.mul_(len(w) ** 0.5 / w.norm())
            if group["weight_decay"]:
                w.mul_(1 - group["lr"] * group["weight_decay"])
            w.add_(x.reshape(filters.shape).permute(0, 3, 1, 2), alpha=-group["lr"])
        self.rest.step()
