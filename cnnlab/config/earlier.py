"""What the shipped configs said in earlier releases, so that the runs begun then still resume."""

from typing import Any

from cnnlab import zoo

EARLIER: dict[str, list[dict[str, Any]]] = {
    "cifar10_fast": [
        {
            "model.layers.25": {"dense": {"units": 10, "bias": False, "init": "uniform"}},
            "model.layers.26": {"scale": 1 / 9},
            "optimizer": {
                **{"name": "sgd", "lr": 1.5, "momentum": 0.85, "nesterov": True},
                "weight_decay": 0.00133,
                "groups": [{"match": "batchnorm*.bias", "lr_factor": 64, "decay_factor": 1 / 64}],
            },
            "schedule": {"name": "linear", "warmup": 0.23, "start": 0.2, "end": 0},
            "train": {"epochs": 12, "batch_size": 1024, "drop_last": True},
        }
    ],
    "finetune": [
        {
            **{f"model.{key}": value for key, value in zoo.architecture("resnet18").items()},
            "model.freeze": ["conv1", "batchnorm1", "block1_*", "block2_*"],
        }
    ],
}
"""For a config's name, each earlier text as the overrides that turn today's back into it."""
