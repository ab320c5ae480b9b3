"""One training step: batch → forward → loss → backward → update."""

from weakref import WeakKeyDictionary

from cnnlab.backends.base import Array, Clock, Replay, Tick
from cnnlab.batches import Samples
from cnnlab.config.schema import Training
from cnnlab.errors import OptionError, under
from cnnlab.layers.base import Context, walk
from cnnlab.losses import Tally
from cnnlab.model import Model
from cnnlab.optim import Optimizer

LOSS_SCALE = "loss_scale"


class Step:
    """Holds what lasts from step to step: the optimizer's running averages and the score.

    In fp16 it also holds the loss scale.
    """

    def __init__(self, model: Model, optimizer: Optimizer, training: Training) -> None:
        self.model, self.optimizer, self.training = model, optimizer, training
        self.ops, self.parameters = model._ops, model._parameters
        if not self.parameters.trainable:
            raise OptionError("no layer has trainable parameters.", "model", "layers")
        with under("optimizer"):
            self.segments = optimizer.segments(self.parameters.spans)
        flat = (self.parameters.size,)
        self.slots = {name: self.ops.zeros(flat) for name in optimizer.slots()}
        self.gradient_sum = self.ops.zeros(flat) if training.accumulate > 1 else None
        self.tally = Tally(model._loss, self.ops)
        self.loss_scale = self.ops.new_loss_scale()
        # A GPU replays the step as one graph, unless a user's own layer needs Python at each step.
        self.replays = all(one.built_in or one.capturable for one in walk(model._network.layers))
        # A recorded step reads the memory of its data set, so it must not outlive that set.
        self._replayers: WeakKeyDictionary[Samples, Replay] = WeakKeyDictionary()

    def run(self, samples: Samples, tick: Tick, count: int, batch_size: int) -> None:
        """Learns from the `count` samples at the tick's position, `batch_size` at a time."""
        samples.fetch(tick.position, count)
        clock, scored = self.ops.clock(tick), self.tally.samples

        def work() -> None:
            with self.ops.scaling(self.loss_scale):
                self._learn(samples, clock, count, batch_size)

        if self.replays:
            if samples not in self._replayers:
                self._replayers[samples] = self.ops.replayer()
            self._replayers[samples]((count, batch_size), work)
        else:
            work()
        self.tally.samples = scored + count  # a replay runs no Python, so it counts nothing

    def _learn(self, samples: Samples, clock: Clock, count: int, batch_size: int) -> None:
        ops, model, gradients = self.ops, self.model, self.parameters.gradients
        weight = model._loss.weight(count)
        for done in range(0, count, batch_size):
            size = min(batch_size, count - done)
            if done:
                clock = ops.advance(clock, batch_size)
            ctx = Context(ops, training=True, clock=clock, seed=model._seed, learning=True)
            x, targets = samples.inputs(size, clock), samples.targets(size, clock)
            model._backpropagate(x, targets, weight, self.tally, ctx)
            if self.gradient_sum is not None:
                ops.blend(self.gradient_sum, 1 if done else 0, self.parameters.gradients, 1)
                gradients = self.gradient_sum

        if self.training.clip_norm is not None:
            ops.clip(gradients, self.training.clip_norm)
        weights = self.parameters.weights
        self.optimizer.update(ops, weights, gradients, self.slots, self.segments, clock)

    def state(self) -> dict[str, Array]:
        """The running averages, by names such as "velocity/conv1.weight", and any loss scale."""
        averages = {
            f"{slot}/{name}": view
            for slot, flat in self.slots.items()
            for name, view in self.parameters.views(flat).items()
        }
        return averages if self.loss_scale is None else averages | {LOSS_SCALE: self.loss_scale}
