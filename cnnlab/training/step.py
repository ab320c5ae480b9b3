"""One training step: batch → forward → loss → backward → (sum over the ranks) → update."""

from collections.abc import Callable, Hashable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Array, Clock, Replay, Tick, Tuning
from cnnlab.config.schema import Training
from cnnlab.data.batches import Samples
from cnnlab.data.dataset import Split
from cnnlab.layers.base import Context
from cnnlab.layers.network import members
from cnnlab.layers.parameters import download_all, write_all
from cnnlab.model import memory
from cnnlab.model.core import ModelCore
from cnnlab.optim.base import Buffers, Optimizer
from cnnlab.optim.own import STATE, OwnUpdate
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import InputError, OptionError, under
from cnnlab.training.weight_sets import WeightSets

LOSS_SCALE = "loss_scale"
MOST_SHAPES = 4  # of batches whose memory is kept
EPOCH_SAMPLES = 1 << 20


class Step:
    """Holds what lasts from step to step: the optimizer's running averages and the score.

    In fp16 it also holds the loss scale.
    """

    def __init__(
        self, core: ModelCore, optimizer: Optimizer, training: Training, weights: WeightSets
    ) -> None:
        self.core = core
        self.optimizer = optimizer
        self.training = training
        self.ops = core.ops
        self.parameters = core.parameters
        if not self.parameters.trainable:
            raise OptionError("no layer has trainable parameters.", "model", "layers")
        with under("optimizer"):
            self.layout = optimizer.layout(
                self.parameters.spans, self.parameters.filters, partial(members, core.network)
            )
        flat = (self.parameters.size,)
        self.slots = {name: self.ops.zeros(flat) for name in optimizer.slots()}
        # The step's gradient: that of its only batch, or the sum of several.
        self.gradient = (
            self.ops.zeros(flat) if training.accumulate > 1 else self.parameters.gradients
        )
        self.cluster = Cluster()
        self.loss_scale = self.ops.new_loss_scale()
        self.meter = core.meter(self.loss_scale)
        self.weights = weights
        self.buffers = Buffers(self.parameters.weights, self.gradient, self.slots, self.loss_scale)
        self.own = self._own_update(optimizer.own) if optimizer.own else None
        # A GPU replays the step as one graph, unless a user's own layer needs Python at each step.
        self.replays = core.network.capturable
        self.replays &= core.loss.built_in or core.loss.capturable  # or their own loss does
        # A recorded step reads the memory of its data set, so it must not outlive that set.
        self._replayers: WeakKeyDictionary[Samples, Replay] = WeakKeyDictionary()

    def _own_update(self, optimizer: Optimizer) -> OwnUpdate:
        spans = self.parameters.spans
        places = {p.name: (spans[p.name].start, p.shape) for p in self.parameters.trainable}
        return OwnUpdate(optimizer, self.ops, self.buffers, self.layout.segments, places)

    def learn_for(self, core: ModelCore) -> None:
        """That is the model, or its part after the layers whose outputs are cached."""
        self.core = core
        if core.loss is not self.meter.loss or core.preprocessing.targets is not self.meter.units:
            self.meter = core.meter(self.loss_scale)

    def join(self, cluster: Cluster) -> None:
        """From now on each rank learns from its share of a step's samples."""
        kinds = cluster.gather(f"{self.ops.name} in {self.ops.precision}")
        with cluster.all_or_none():
            if len(set(kinds)) > 1:
                raise InputError(
                    f"some ranks run on {' and some on '.join(sorted(set(kinds)))}. "
                    "Give --backend and --precision values that suit them all."
                )
        self.cluster, self._add_up = cluster, self.ops.connect(cluster)

    def needed_bytes(self, train: Split, augment: Augment, batch_size: int) -> int:
        """The memory for the weights, all that goes with them, and a batch of such samples."""
        core = self.core

        def work() -> None:
            self._find_gradient(samples, clock, batch_size, batch_size, batch_size)
            if self.replays:  # or else a user's own code might really change the weights
                self._update(clock)

        averaging = self.training.average is not None
        copies = len(self.slots) + (self.training.accumulate > 1) + 2 * averaging
        copies += 2 if self.own else 0  # as many as Adam keeps
        with core.working():
            samples = Samples(self.ops, train.x[:1], train.y[:1], core.preprocessing, augment)
            clock = self.ops.clock(Tick())
            return memory.step_bytes(self.ops, core.network, batch_size, copies, work)

    def tune(self, samples: Samples, batch_size: int, tuning: Tuning) -> dict[str, str]:
        """Chooses the plans for full batches. Rank 0 does so for all, which then round alike."""
        cluster = self.cluster
        size = len(self.cluster.share(batch_size, rank=0))

        def work() -> None:
            self._find_gradient(samples, self.ops.clock(Tick()), size, size, size)

        with cluster.all_or_none():
            plans = {} if cluster.rank else self.ops.tune(work, tuning)
        mode, plans = cluster.broadcast((tuning.mode, plans))
        if cluster.rank:
            self.ops.tune(work, tuning._replace(mode=mode, known=plans, follows=True))
        return plans

    def run(self, samples: Samples, tick: Tick, count: int, batch_size: int) -> None:
        """Learns from the `count` samples at the tick's position, `batch_size` at a time."""
        samples.fetch(tick.position, count)
        scored = self.meter.samples
        if self.cluster.size > 1:
            self._run_together(samples, tick, count, batch_size)
        else:
            clock = self.ops.clock(tick)

            def learn() -> None:
                self._find_gradient(samples, clock, count, batch_size, count)
                self._update(clock)

            self._replay(samples, (count, batch_size), learn)
        if self.own:
            self.own.run(tick.lr)
            self.weights.add_to_average()
        self.meter.samples = scored + count  # a replay runs no Python, so it counts nothing
        self.weights.averaged_steps += 1

    def _run_together(self, samples: Samples, tick: Tick, count: int, batch_size: int) -> None:
        """The gradient is a sum over samples, so each rank can add up a part of it.

        All then make the same update, and their weights stay equal.
        """
        cluster = self.cluster
        mine = cluster.share(count)
        own_size = len(cluster.share(batch_size, rank=0))
        shares = (len(cluster.share(count, rank)) for rank in range(cluster.size))
        if any(share % own_size == 1 for share in shares) or own_size == 1:
            self.adopt_statistics()  # batch norm reads them if it has only one sample
        clock = self.ops.clock(tick._replace(position=tick.position + mine.start))
        if mine:
            work = partial(self._find_gradient, samples, clock, len(mine), own_size, count)
            self._replay(samples, (count, batch_size), work)
        else:
            self.ops.write(self.gradient, np.zeros(self.gradient.shape))
        self._add_up(self.gradient)
        self._replay(samples, "update", partial(self._update, clock))

    def _find_gradient(
        self, samples: Samples, clock: Clock, count: int, batch_size: int, out_of: int
    ) -> None:
        """What the `count` samples at the clock add to the gradient of a step of `out_of`."""
        ops = self.ops
        core = self.core
        for done in range(0, count, batch_size):
            size = min(batch_size, count - done)
            if done:
                clock = ops.advance(clock, batch_size)
            ctx = Context(ops, training=True, clock=clock, seed=core.seed, learning=True)
            x = samples.inputs(size, clock)
            targets = samples.targets(size, clock, core.task.outputs)
            core.backpropagate(x, targets, core.loss.per_sample(out_of), self.meter, ctx)
            if self.training.accumulate > 1:
                ops.blend(self.gradient, 1 if done else 0, self.parameters.gradients, 1)

    def _update(self, clock: Clock) -> None:
        if self.training.clip_norm is not None:
            self.ops.clip(self.gradient, self.training.clip_norm, self.loss_scale)
        if self.loss_scale is not None:
            self.ops.adjust_loss_scale(self.loss_scale, self.gradient)
        self.optimizer.update(self.ops, self.buffers, self.layout, clock)
        if not self.own:  # whose update is yet to come
            self.weights.add_to_average()

    def _replay(self, samples: Samples, key: Hashable, work: Callable[[], None]) -> None:
        if not self.replays:
            return work()
        if samples not in self._replayers:
            self._replayers[samples] = self.ops.replayer()
        return self._replayers[samples](key, work)

    def adopt_statistics(self) -> None:
        """Each rank's batch norms see only its own samples. Rank 0's running averages count."""
        if self.cluster.size > 1:
            arrays = {p.name: self.parameters.values[p.name] for p in self.parameters.statistics}
            arrays |= self.weights.averaged_statistics()
            for name, values in self.cluster.broadcast(download_all(self.ops, arrays)).items():
                self.ops.write(arrays[name], values)

    def state(self) -> dict[str, np.ndarray]:
        """The running averages, by names such as "velocity/conv1.weight", and any loss scale."""
        return download_all(self.ops, self._arrays()) | (self.own.tensors() if self.own else {})

    def restore(self, tensors: dict[str, np.ndarray]) -> None:
        """The precision may have changed, so a loss scale is taken only if both sides have one."""
        arrays = self._arrays()
        if LOSS_SCALE not in arrays or LOSS_SCALE not in tensors:
            arrays.pop(LOSS_SCALE, None)
            tensors = {name: tensor for name, tensor in tensors.items() if name != LOSS_SCALE}
        if self.own:
            self.own.restore({name: one for name, one in tensors.items() if name.startswith(STATE)})
            tensors = {name: one for name, one in tensors.items() if not name.startswith(STATE)}
        write_all(self.ops, arrays, tensors)

    def _arrays(self) -> dict[str, Array]:
        averages = {
            f"{slot}/{name}": view
            for slot, flat in self.slots.items()
            for name, view in self.parameters.views(flat).items()
        }
        averages |= self.weights.arrays()
        return averages if self.loss_scale is None else averages | {LOSS_SCALE: self.loss_scale}


class Feeder:
    """Takes the batches of a user's own loop, and copies each into the same memory.

    A GPU can then replay the step as a graph.

    Dropout draws its masks from the epoch and from a sample's position in it. So the batches are
    numbered as one long epoch, and get the masks that an unshuffled `fit` would give them.
    """

    def __init__(self, core: ModelCore, augment: Augment) -> None:
        self._core = core
        self._augment = augment
        self._held: dict[object, Samples] = {}
        self._seen = 0

    def is_new(self, batch: Split) -> bool:
        return _shape_of(batch) not in self._held

    def feed(self, batch: Split, step: int, lr: float) -> tuple[Samples, Tick]:
        x, y = batch
        core = self._core
        count = len(batch.y)
        if self.is_new(batch):
            if len(self._held) == MOST_SHAPES:
                del self._held[next(iter(self._held))]
            blank = np.zeros(x.shape, x.dtype), np.zeros_like(y)
            samples = Samples(core.ops, *blank, core.preprocessing, self._augment, core.seed)
            samples.order = core.ops.zeros((EPOCH_SAMPLES + count,), np.int32)
            self._held[_shape_of(batch)] = samples
        samples = self._held[_shape_of(batch)]
        # Augmentation draws from the epoch and the sample's row, and the rows here never change.
        epoch, position = (step, 0) if self._augment else divmod(self._seen, EPOCH_SAMPLES)
        self._seen += count
        core.ops.write(samples.x, np.asarray(x))
        core.ops.write(samples.y, y)
        core.ops.write(samples.order[position : position + count], np.arange(count, dtype=np.int32))
        return samples, Tick(step, epoch, position, lr)


def _shape_of(batch: Split) -> object:
    return batch.x.shape, batch.x.dtype, batch.y.shape, batch.y.dtype
