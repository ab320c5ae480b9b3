"""The networks that the benchmarks run: the shipped configs, and two more written out here."""

from typing import Any

SGD = {"name": "sgd", "lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 5e-4}


def config(name: str) -> str | dict[str, Any]:
    """What `cnnlab.Model.from_config` takes."""
    if name not in _LAYERS:
        return name
    return {"model": {"input": [32, 32, 3], "layers": _LAYERS[name]()}, "optimizer": SGD}


def _conv(filters: int, kernel: int = 3, stride: int = 1) -> dict[str, Any]:
    options = {"kernel": kernel, "stride": stride, "padding": kernel // 2, "bias": False}
    return {"conv": {"filters": filters, **options}}


def _resnet18() -> list[Any]:
    """He, Zhang, Ren and Sun (2015), with the usual 3×3 stem for CIFAR."""
    layers = [_conv(64), "batchnorm", "relu"]
    for filters in (64, 128, 256, 512):
        for stride in (1 if filters == 64 else 2, 1):
            main = [_conv(filters, 3, stride), "batchnorm", "relu", _conv(filters), "batchnorm"]
            shortcut = [_conv(filters, 1, stride), "batchnorm"] if stride > 1 else []
            layers += [{"residual": {"layers": main, "shortcut": shortcut}}, "relu"]
    return [*layers, "global_avgpool", {"dense": 10}]


def _cifar10_fast() -> list[Any]:
    """The architecture of Keller Jordan's airbench94, simplified."""
    norm = {"batchnorm": {"scale": False, "momentum": 0.4}}
    stem = {"filters": 24, "kernel": 2, "padding": "valid", "trainable": False}
    layers: list[Any] = [{"conv": stem}, "gelu"]
    for filters in (64, 256, 256):
        layers += [_conv(filters), "maxpool", norm, "gelu", _conv(filters), norm, "gelu"]
    head = [{"maxpool": 3}, "flatten", {"dense": {"units": 10, "bias": False}}, {"scale": 1 / 9}]
    return layers + head


_LAYERS = {"resnet18": _resnet18, "cifar10_fast": _cifar10_fast}
