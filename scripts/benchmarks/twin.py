"""The same network in PyTorch, with the same weights: the benchmarks' peer, the tests' oracle."""

from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn import functional as F

from cnnlab import Model, optim
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.layers.containers import written_out
from scripts.benchmarks.twin_muon import TwinMuon

IN_PLACE = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
}
"""These overwrite their input where they may, as they do in timm's and torchvision's networks."""


class Residual(nn.Module):
    def __init__(self, layers: nn.Module, shortcut: nn.Module, drop: float) -> None:
        super().__init__()
        self.layers, self.shortcut, self.drop = layers, shortcut, drop

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        main = self.layers(x)
        if self.drop and self.training:
            main = main * F.dropout(x.new_ones(len(x), *[1] * (main.ndim - 1)), self.drop)
        return main + self.shortcut(x)


class Concat(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class Gate(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        g = super().forward(x)
        return x * (g if g.ndim == x.ndim else g[:, :, None, None])


class LayerNorm(nn.LayerNorm):
    """Over the channels, as timm does it. Under channels_last that moves nothing."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ChannelScale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight.view(-1, *[1] * (x.ndim - 2))


class Function(nn.Module):
    def __init__(self, function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class Twin(nn.Module):
    """Takes N×C×H×W, and stops before a final softmax or sigmoid, as PyTorch's losses expect."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.named: dict[str, nn.Module] = {}
        self.learning = [one.name for one in core_of(model).network.parameters if one.trainable]
        layers = core_of(model).network.layers
        self.body = self._sequence(
            layers[:-1] if layers[-1].is_built_in(core_of(model).loss.final) else layers
        )
        tensors = {name: torch.from_numpy(value) for name, value in model.state_dict().items()}
        self.to(next(iter(tensors.values())).dtype)
        with torch.no_grad():
            for parameter in core_of(model).network.parameters:
                self.tensor(parameter.name).copy_(tensors[parameter.name])
                self._own(parameter.name).requires_grad_(parameter.trainable)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x)

    def tensor(self, name: str, grad: bool = False) -> torch.Tensor:
        """A view of the tensor, or of its gradient, in cnnlab's layout."""
        tensor = self._own(name).grad if grad else self._own(name).detach()
        return tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor

    def optimizer(self, ours: optim.Optimizer, names=None, **more) -> torch.optim.Optimizer:
        """For the parameters of those names, or else for all that learn."""
        names = self.learning if names is None else names
        if isinstance(ours, optim.Muon):
            filters = [name for name in names if self._own(name).ndim == 4]
            rest = self.optimizer(ours.rest, [n for n in names if n not in filters], **more)
            return TwinMuon(ours, self._groups(ours, filters), rest)
        options = {
            key: value for key, value in ours.plain().items() if key not in ("name", "groups")
        }
        kind = getattr(torch.optim, type(ours).__name__)
        return kind(self._groups(ours, names), **options, **more)

    def _groups(self, ours: optim.Optimizer, left: list[str]) -> list[dict]:
        """A parameter belongs to the first group that matches its name."""
        groups = []
        for group in [*ours.groups, optim.Group("*")]:
            names = [name for name in left if fnmatchcase(name, group.match)]
            left = [name for name in left if name not in names]
            lr, decay = ours.lr * group.lr_factor, ours.weight_decay * group.decay_factor
            if tensors := [self._own(name) for name in names]:
                groups.append({"params": tensors, "lr": lr, "weight_decay": decay})
        return groups

    def _own(self, name: str) -> torch.Tensor:
        layer, _, tensor = name.rpartition(".")
        return getattr(self.named[layer], tensor)

    def _sequence(self, layers: list) -> nn.Sequential:
        modules: list[nn.Module] = []
        for layer in written_out(layers):
            may_overwrite = bool(modules) and isinstance(
                modules[-1], nn.Conv2d | nn.ConvTranspose2d | nn.Linear | nn.BatchNorm2d | Residual
            )
            kind = IN_PLACE.get(layer.kind)
            module = kind(may_overwrite) if kind else self._module(layer)
            self.named[layer.name] = module
            modules.append(module)
        return nn.Sequential(*modules)

    def _module(self, layer) -> nn.Module:
        channels = layer.input_shape[-1]
        match layer:
            case L.Conv(geometry=g):  # PyTorch pads both sides alike, so `same` needs an odd kernel
                window = g.kernel, g.stride, g.padding, g.dilation
                return nn.Conv2d(channels, layer.filters, *window, g.groups, layer.bias)
            case L.ConvTranspose(geometry=g):
                window = g.kernel, g.stride, g.padding, layer.output_padding
                return nn.ConvTranspose2d(channels, layer.filters, *window, bias=layer.bias)
            case L.Upsample():
                return nn.Upsample(scale_factor=layer.factor, mode=layer.mode)
            case L.Reshape():
                return Function(lambda x: x.movedim(1, -1).reshape(-1, *layer.shape).movedim(-1, 1))
            case L.Dense():
                return nn.Linear(channels, layer.units, layer.bias)
            case L.BatchNorm():
                kind = nn.BatchNorm2d if len(layer.input_shape) == 3 else nn.BatchNorm1d
                norm = kind(channels, layer.eps, layer.momentum)
                norm.weight.requires_grad_(layer.scale)
                return norm
            case L.LayerNorm():
                return LayerNorm(channels, layer.eps)
            case L.GroupNorm():
                return nn.GroupNorm(layer.groups, channels, layer.eps)
            case L.ChannelScale():
                return ChannelScale(channels)
            case L.MaxPool(geometry=g):
                return nn.MaxPool2d(g.kernel, g.stride, g.padding)
            case L.AvgPool(geometry=g):
                return nn.AvgPool2d(g.kernel, g.stride, g.padding, count_include_pad=False)
            case L.GlobalAvgPool():
                return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
            case L.Flatten():  # in cnnlab's order, which under channels_last moves nothing
                return Function(lambda x: x.movedim(1, -1).flatten(1))
            case L.Residual():
                return Residual(*map(self._sequence, (layer.layers, layer.shortcut)), layer.drop)
            case L.Concat():
                return Concat(map(self._sequence, layer.branches))
            case L.Gate():
                return Gate(*self._sequence(layer.layers))
            case L.Scale():
                return Function(lambda x: x * layer.factor)
            case L.Product():
                return Function(lambda x: x.unflatten(1, (-1, layer.group)).prod(2))
            case L.Dropout():
                return nn.Dropout(layer.rate)
            case L.LeakyReLU():
                return nn.LeakyReLU(layer.slope)
            case L.GELU():
                return nn.GELU("none" if layer.exact else "tanh")
            case L.Softmax():
                return nn.Softmax(1)
        return {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh}[layer.kind]()
