"""The keys of a config. Layers, losses, optimizers, schedules and data bring their own."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

import numpy as np

from cnnlab import tasks
from cnnlab.backends import BackendName, Precision, Tune
from cnnlab.backends.augmentation import Augment
from cnnlab.data.dataset import Dataset
from cnnlab.data.preprocessing import Normalization
from cnnlab.data.sources import DataSource
from cnnlab.data.sources.table import Table
from cnnlab.data.views import Views
from cnnlab.layers.base import Layer
from cnnlab.layers.network import Architecture, Network, head_of, named_by
from cnnlab.losses import CrossEntropy, Loss
from cnnlab.optim import SGD, Adam, Optimizer
from cnnlab.optim.schedules import Constant, Schedule
from cnnlab.support.errors import OptionError, suggest, under
from cnnlab.support.options import (
    Count,
    Flag,
    Options,
    Positive,
    Seed,
    Share,
    Text,
    as_yaml,
    convert,
    plain_value,
    rule,
)
from cnnlab.tasks import TaskName, is_auto, options_of
from cnnlab.tasks.scores import Monitor
from cnnlab.zoo.unet import unet

Decoder = Literal["none", "unet", "auto"]
NO_HEAD = "the last layer with weights must be a dense one or a convolution."


@dataclass
class ModelSection(Architecture):
    weights: Text | None = None  # a model to start from
    decoder: Decoder = "none"  # makes the layers of a classifier the encoder of a U-Net
    new_head: Flag = False  # fit the last layer to the data's classes, and train it anew
    freeze: list[Text] = field(default_factory=list)

    def check(self) -> None:
        super().check()
        if self.new_head and head_of(self.layers) is None:
            raise OptionError(NO_HEAD, "new_head")

    def bare(self) -> Network:
        """`layers` as they are, without a decoder."""
        try:
            return Network(Architecture(self.input, self.layers))
        except OptionError:
            if self.decoder == "unet" and len(self.input) == 3:
                self._refuse_if_too_small()
            raise

    def _refuse_if_too_small(self) -> None:
        height, width, channels = self.input
        for side in (8, 16, 32, 64):
            try:
                Network(Architecture([max(height, side), max(width, side), channels], self.layers))
            except OptionError:
                continue
            problem = f"this encoder would halve {height}×{width} to nothing."
            raise OptionError(f"{problem} Use any size from {side}×{side} up.", "input")

    @property
    def adds_decoder(self) -> bool:
        """Layers that end in a map need none."""
        return self.decoder == "unet" and len(self.bare().output_shape) == 1

    @property
    def fits_head(self) -> bool:
        """A decoder has a head of its own, which is as new as the rest of it."""
        return self.new_head or self.adds_decoder

    def whole(self) -> Network:
        """With its decoder, if it gets one."""
        if not self.adds_decoder:
            return self.bare()
        if head_of(self.layers) is None:
            raise OptionError(NO_HEAD, "decoder")
        classifier = self.bare()
        with under("decoder"):
            return Network(Architecture(self.input, unet(classifier)))

    def network(self) -> Network:
        """With the layers that `freeze` names, and all those inside them, not trainable."""
        network = self.whole()
        for index, pattern in enumerate(self.freeze):
            with under("freeze", index):
                for layer in _matching(network, pattern):
                    if not hasattr(layer, "trainable"):
                        raise OptionError(
                            f"{layer.name} has no option 'trainable' to freeze it by."
                        )
                    layer.trainable = False
        return Network(network.architecture) if self.freeze else network


def _matching(network: Network, pattern: str) -> list[Layer]:
    found = named_by(network, pattern)
    if found:
        return found
    names = [str(layer.name) for layer in network.layers if layer.parameters or layer.inside()]
    raise OptionError(f"'{pattern}' names no layer with parameters. {suggest(pattern, names)}")


RunName = Annotated[
    str, rule("a name that a folder can have", pattern=r"^[^./\\\x00][^/\\\x00]*$", max_length=100)
]


@dataclass
class Training(Options):
    """A config's `train` section."""

    epochs: Count = 10
    batch_size: Annotated[Count | Literal["full"], rule("a whole number above 0, or full")] = 128
    accumulate: Count = 1
    clip_norm: Positive | None = None
    tolerance: Positive | None = None
    patience: Count | None = None
    drop_last: Flag = False
    average: Share | None = None
    monitor: Monitor = "loss"


@dataclass(kw_only=True)
class Config(Options):
    name: RunName = "run"
    seed: Seed = 0
    backend: BackendName = "auto"
    precision: Precision = "fp32"
    fuse: Flag = True
    tune: Tune = "auto"
    tensorboard: Flag = False
    task: TaskName = "auto"
    data: DataSource | None = None
    model: ModelSection
    loss: Loss = field(
        default_factory=CrossEntropy, metadata={"either": (Loss, list[Loss], Literal["auto"])}
    )
    optimizer: Optimizer = field(default_factory=Adam)
    schedule: Schedule = field(default_factory=Constant)
    train: Training = field(default_factory=Training)
    test_augment: Views = field(default_factory=Views)

    def __post_init__(self) -> None:
        """What is `auto` gets a stand-in here, until `settle` has seen the data."""
        self._auto: dict[str, dict[str, Any]] = {}  # with the options that the user has set
        # By task, what loads the config again with its `when`, if only the data can tell the task.
        self.when: dict[str, Callable[[], Config]] = {}
        self._open_loss: Any = None  # as it was given, while it still depends on the task
        with under("loss"):
            given = self.loss if is_auto(self.loss) else convert(Loss, self.loss)
            if is_auto(given) or given.is_undecided:
                self._open_loss = given
            self.loss = tasks.choose_loss(given, str(self.task).lower())
        if isinstance(self.data, dict) and is_auto(self.data.get("augment")):
            self._auto["augment"] = options_of(self.data["augment"])
            self.data = self.data | {"augment": self._auto["augment"]}
        super().__post_init__()

    @property
    def needs_data(self) -> bool:
        """Whether the model or its training cannot be made until the data has been seen."""
        is_open = bool(self._auto or self._open_loss or self.when)
        return self.model.fits_head or self.model.decoder == "auto" or is_open

    def for_data(self, dataset: Dataset) -> "Config":
        """This config with `model.decoder` settled, or the one that `when` makes of it."""
        if not (self.when or self.model.decoder == "auto"):
            return self
        task = tasks.of_data(dataset) if self.task == "auto" else self.task
        if task in self.when:
            return self.when[task]()
        if self.model.decoder == "auto":
            self.model.decoder = tasks.TASKS[task].auto_decoder
            self.check()
        return self

    def settle_loss(self, dataset: Dataset) -> None:
        if self._open_loss:
            self._choose_loss(tasks.of_data(dataset) if self.task == "auto" else self.task)
            self._open_loss = None

    def _choose_loss(self, task: str) -> None:
        fixed = None if self.model.fits_head else self.network
        with under("loss"):
            self.loss = tasks.choose_loss(self._open_loss, task, fixed)

    def settle_augment(self, y: np.ndarray) -> None:
        """Once the network has its head, and the loss is known."""
        if "augment" in self._auto and self.data:
            task = tasks.named(self.task, self.network, self.loss)
            task = tasks.of_targets(y, task) if self.task == "auto" else task
            usual = task.auto_augment if len(self.network.input_shape) == 3 else {}
            self.data.augment = Augment.parse(usual | self._auto.pop("augment"))
        self.check()

    def plain(self) -> Any:
        plain = super().plain()
        if self._open_loss:
            plain["loss"] = plain_value(self._open_loss)
        for key, options in self._auto.items():
            plain["data"][key] = {"name": "auto", **options} if options else "auto"
        return plain

    @classmethod
    def advice(cls, unknown: str, names: list[str]) -> str:
        """`epochs` is a good word in the wrong place."""
        sections = {"train": Training, "optimizer": SGD, "model": ModelSection, "data": Table}
        for section, options in sections.items():
            if unknown in {option.name for option in fields(options)}:
                return f"It belongs under {section}, as {section}.{unknown}."
        return super().advice(unknown, names)

    def check(self) -> None:
        with under("model"):
            self.network = self.model.network()
        if self._open_loss:
            self._choose_loss(self.task)
        with under("test_augment"):
            self.test_augment.check_shapes(self.network.input_shape, self.network.output_shape)
        if self.data is not None:
            self.data.expect(tasks.wanted_targets(self.task, self.loss))
            with under("data"):
                with under("augment"):
                    self.data.augment.check_shape(self.network.input_shape)
                if isinstance(self.data.normalize, Normalization):
                    with under("normalize"):
                        self.data.normalize.check_channels(self.network.input_shape[-1])

    def check_task(self) -> None:
        """Apart from `check`, as a network that cannot be trained may still be looked at."""
        tasks.named(self.task, self.network, self.loss).check_model()

    def paths(self) -> dict[tuple[str, str], str]:
        """Each path, by its section and key."""
        paths = self.data.paths() if self.data else {}
        found = {("data", key): path for key, path in paths.items()}
        return found | ({("model", "weights"): self.model.weights} if self.model.weights else {})

    def as_yaml(self) -> str:
        """With every default written out, so that it means the same to any later release."""
        return as_yaml(self.plain())
