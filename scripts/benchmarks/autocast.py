"""PyTorch in one of cnnlab's precisions, as its own guide to mixed precision sets it up."""

from contextlib import AbstractContextManager

import torch

from scripts.benchmarks.twin_muon import TwinMuon

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Autocast:
    """In fp16 it scales the loss, as cnnlab does. With a fused optimizer that never waits."""

    def __init__(self, device: str, precision: str) -> None:
        self.device, self.dtype = device, DTYPES[precision]
        self.is_on = precision != "fp32"
        self.scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")

    def __call__(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device, self.dtype if self.is_on else None, enabled=self.is_on)

    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        """Fused SGD leaves its momentum uninitialised if an overflow skips its very first step."""
        if isinstance(optimizer, TwinMuon) and self.is_on:
            optimizer.dtype = self.dtype
        for group in optimizer.param_groups:
            for weights in group["params"] if group.get("momentum") else []:
                optimizer.state[weights]["momentum_buffer"] = torch.zeros_like(weights)

    def learn(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
        self.scaler.scale(loss).backward()
        self.scaler.step(optimizer)
        self.scaler.update()
