"""PyTorch networks with the names that torchvision and timm give their modules.

Import this only once the `torch` fixture has found PyTorch.
"""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


class Block(nn.Module):
    """`convolutions` holds each one's (filters, kernel, stride)."""

    def __init__(self, channels, convolutions):
        super().__init__()
        self.depth, inputs = len(convolutions), channels
        for number, (filters, kernel, stride) in enumerate(convolutions, 1):
            conv = nn.Conv2d(inputs, filters, kernel, stride, kernel // 2, bias=False)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(filters))
            inputs = filters
        stride, self.downsample = max(stride for _, _, stride in convolutions), nn.Identity()
        if stride > 1 or channels != filters:
            conv = nn.Conv2d(channels, filters, 1, stride, bias=False)
            self.downsample = nn.Sequential(conv, nn.BatchNorm2d(filters))

    def forward(self, x):
        y = self.bn1(self.conv1(x))
        for number in range(2, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y.relu()))
        return (y + self.downsample(x)).relu()


def resnet(widths=(64, 128, 256, 512), classes=1000, bottleneck=False):
    stages, channels = {}, widths[0]
    for stage, width in enumerate(widths, 1):
        blocks = []
        for stride in (1 if stage == 1 else 2, 1):
            basic = [(width, 3, stride), (width, 3, 1)]
            narrow = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            blocks.append(Block(channels, narrow if bottleneck else basic))
            channels = 4 * width if bottleneck else width
        stages[f"layer{stage}"] = nn.Sequential(*blocks)
    return named(
        conv1=nn.Conv2d(3, widths[0], 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(widths[0]),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
        **stages,
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(channels, classes),
    )


def vgg(stages, last_map, hidden, classes, batchnorm=False, library="torchvision"):
    features, channels = [], 3
    for stage in stages:
        for filters in stage:
            norm = [nn.BatchNorm2d(filters)] if batchnorm else []
            features += [nn.Conv2d(channels, filters, 3, padding=1), *norm, nn.ReLU()]
            channels = filters
        features.append(nn.MaxPool2d(2))
    if library == "timm":
        first, second = nn.Conv2d(channels, hidden, last_map), nn.Conv2d(hidden, hidden, 1)
        return named(
            features=nn.Sequential(*features),
            pre_logits=named(fc1=first, act1=nn.ReLU(), fc2=second, act2=nn.ReLU()),
            head=named(flatten=nn.Flatten(), fc=nn.Linear(hidden, classes)),
        )
    classifier = nn.Sequential(
        *(nn.Linear(channels * last_map[0] * last_map[1], hidden), nn.ReLU(), nn.Dropout()),
        *(nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout()),
        nn.Linear(hidden, classes),
    )
    return named(features=nn.Sequential(*features), flatten=nn.Flatten(), classifier=classifier)


def randomized(network):
    """PyTorch's own start lets the signal fade, and makes batch norm do nothing."""
    torch.manual_seed(0)
    for name, tensor in network.state_dict().items():
        if tensor.ndim > 1:
            nn.init.kaiming_normal_(tensor)
        elif name.endswith(("weight", "running_var")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim == 1:
            tensor.normal_(0, 0.2)
    return network.eval()


def logits(network, x):
    with torch.no_grad():
        return network(torch.from_numpy(np.moveaxis(x, -1, 1).astype(np.float32))).numpy()
