"""A model file that also holds all that is needed to go on training.

Shuffling, augmentation and dropout are functions of the seed and the epoch, so there is no random
state to keep: the weights, the optimizer's averages, fp16's loss scale, the history and the place
in the epoch are everything.
"""

from dataclasses import replace

from cnnlab.config import Config
from cnnlab.config.overrides import differences
from cnnlab.formats import migrations, model_file, run_folder
from cnnlab.formats.model_file import Description, ModelFile
from cnnlab.support.errors import InputError, worded
from cnnlab.support.log import warn
from cnnlab.support.options import show
from cnnlab.training.history import Row
from cnnlab.training.loop import Loop

MAY_CHANGE = (
    "name",
    "backend",
    "precision",
    "fuse",
    "tune",
    "tensorboard",
    "data.path",
    "data.images",
    "model.weights",
    "train.epochs",
    "train.tolerance",
    "train.patience",
)


class Snapshot:
    """A copy of the loop as it stands, to be written later."""

    def __init__(self, loop: Loop) -> None:
        self._model = loop.core.state()
        self._seen = loop.core.seen
        self._place, self._tensors = loop.state()
        self._fingerprints = loop.fingerprints
        self._notes = loop.notes
        self._epochs = len(loop.history)
        self._best = loop.weights.best
        self.is_best = stands_at_best(loop)

    @property
    def history(self) -> list[Row]:
        """It shares the loop's growing list, as a copy after each epoch would take too long."""
        return self._place["history"][: self._epochs]

    def checkpoint(self, config: Config) -> ModelFile:
        training = {"config": config.plain(), **self._fingerprints, **self._place}
        training["history"] = self.history
        training["notes"] = self._notes
        training["best"] = self._best and model_file.checksum({}, self._best)
        return replace(
            self._model, training=training, training_tensors=self._tensors, seen=self._seen
        )

    def best_model(self) -> ModelFile:
        assert self._best is not None  # a run always keeps its best
        return ModelFile(self._model.description, self._best)


def stands_at_best(loop: Loop) -> bool:
    return not loop.unfinished and loop.weights.best_epoch == len(loop.history)


def restore(content: ModelFile, loop: Loop, config: Config) -> None:
    """Puts a new loop where the one that saved the checkpoint stood."""
    saved = content.training
    if saved is None:
        raise InputError("it holds a model, but nothing to resume its training from.")
    earlier = Config.parse(saved["config"])
    require_same_run(earlier, config)
    if content.description.classes != loop.core.classes:
        raise InputError(f"its classes were {show(content.description.classes)}.")
    change = run_folder.change_of_data(content, loop.fingerprints)
    if change:
        raise InputError(f"the data has changed, {change}.")
    loop.restore(saved, content.training_tensors or {})
    loop.core.restore(content)
    loop.notes = list(dict.fromkeys(run_folder.notes_of(content) + loop.notes))
    begun = len(loop.history) + bool(loop.unfinished)
    if begun > config.train.epochs:
        raise InputError(f"it has begun {begun} epochs already. Ask for at least that.")
    if config.train.epochs > earlier.train.epochs:
        loop.stopping = False  # whatever a callback once said, the user now wants more
    if config.train.epochs != earlier.train.epochs and config.schedule.needs_length:
        _tell_new_rate(loop, config)


def _tell_new_rate(loop: Loop, config: Config) -> None:
    done = len(loop.history)
    if 0 < done < config.train.epochs:
        steps = loop.steps_done // done
        rate = config.optimizer.lr * config.schedule.at(done * steps, steps, config.train.epochs)
        warn(
            f"note: the {config.schedule.kind} schedule now spans {config.train.epochs} epochs, so "
            f"epoch {done + 1} starts at a rate of {rate:.2g}. For its whole course, start a new "
            "run with model.weights set to this one"
        )


def hand_out(loop: Loop, config: Config) -> None:
    """Puts every rank's loop where rank 0's stands, and has them learn together."""
    cluster = loop.cluster
    content = None
    if cluster.rank == 0:
        content = Snapshot(loop).checkpoint(config)
        content.description = content.description.plain()  # its layers hold the backend's arrays
    content = cluster.broadcast(content)
    with cluster.all_or_none():
        if cluster.rank and content:
            content.description = Description.parse(content.description)
            try:
                restore(content, loop, config)
            except InputError as error:
                raise InputError(f"it differs from rank 0: {error}") from error
    loop.step.join(cluster)


def require_same_run(saved: Config, config: Config) -> None:
    saved.optimizer = migrations.without_dead_groups(saved.optimizer, saved.network)
    for key, values in differences({0: saved.plain(), 1: config.plain()}, by_item=True):
        was, now = map(values.get, (0, 1))
        is_spent = key.endswith(".init") and now == "auto"  # the first weights are long drawn
        if key not in MAY_CHANGE and not is_spent:
            raise InputError(
                f"this run has {key} = {show(was)}, not {show(now)}. To continue it as it is, "
                f"give {worded('--resume RUN alone', 'its own config.yaml')}. To change that, "
                "start a new run in another folder."
            )
