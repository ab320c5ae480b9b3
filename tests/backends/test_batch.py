"""Batches, augmentation and dropout, against a slow reading of their docstrings."""

import numpy as np
import pytest

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Tick
from cnnlab.support.randomness import random_bits
from tests.backends.bench import shape_name

KEY = 0xDEADBEEF  # too large for an int32

AUGMENTATIONS = {
    "none": None,
    "idle": Augment(),
    "flip": Augment(flip=True),
    "alternate": Augment(flip="alternate"),
    "shift": Augment(shift=2),
    "shift_out_of_sight": Augment(shift=9),
    "reflect": Augment(shift=4, fill="reflect"),
    "odd_cutout": Augment(cutout=3),
    "even_cutout": Augment(cutout=4),
    "cutout_beyond_image": Augment(cutout=9),
    "all": Augment(flip=True, shift=2, cutout=2),
    "all_reflected": Augment(flip="alternate", shift=3, fill="reflect", cutout=3),
}


def bits(key, *counters):
    for counter in counters:
        key = int(random_bits(key, counter)[0])
    return key


def mirror(index, size):
    """−1 shows 1, and `size` shows size − 2."""
    return abs(index) if index < size else 2 * (size - 1) - index


def augmented(image, row, epoch, change):
    height, width, _ = image.shape
    draw = [bits(KEY, epoch, row, i) for i in range(5)]

    coin = epoch + bits(KEY, 0, row, 0) if change.flip == "alternate" else draw[0]
    if change.flip and coin % 2:
        image = image[:, ::-1]

    down, right = (draw[i] % (2 * change.shift + 1) - change.shift for i in (1, 2))
    top, left = draw[3] % height - change.cutout // 2, draw[4] % width - change.cutout // 2
    result = np.zeros_like(image)
    for h, w in np.ndindex(height, width):
        from_h, from_w = h + down, w + right
        if change.fill == "reflect":
            from_h, from_w = mirror(from_h, height), mirror(from_w, width)
        cut_out = top <= h < top + change.cutout and left <= w < left + change.cutout
        if 0 <= from_h < height and 0 <= from_w < width and not cut_out:
            result[h, w] = image[from_h, from_w]
    return result


def check_gather(bench, inputs, count, tick, change):
    backend, channels = bench.backend, inputs.shape[-1]
    order = bench.rng.permutation(len(inputs)).astype(np.int32)
    scale, offset = bench.normal(channels, spread=0.01), bench.normal(channels)
    rows = order[tick.position : tick.position + count]
    expected = inputs[rows] * scale + offset
    if change is not None:
        expected = [augmented(expected[i], row, tick.epoch, change) for i, row in enumerate(rows)]
    inputs, order, scale, offset = map(bench.input, (inputs, order, scale, offset))
    batch = backend.gather_inputs(
        inputs, order, count, backend.clock(tick), scale, offset, change, KEY
    )
    bench.check(batch, expected)


def random_inputs(bench, dtype, *shape):
    if dtype == "uint8":
        return bench.rng.integers(256, size=shape, dtype=np.uint8)
    return bench.normal(*shape, spread=100)


@pytest.mark.parametrize("dtype", ["uint8", "float"])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_gather_inputs_augments(bench, name, dtype):
    images = random_inputs(bench, dtype, 30, 5, 7, 3)
    for tick in Tick(epoch=0, position=0), Tick(step=9, epoch=3, position=11):
        check_gather(bench, images, 19, tick, AUGMENTATIONS[name])


@pytest.mark.parametrize("shape", [(32, 32, 3), (9, 4, 1), (4, 4, 5)], ids=shape_name)
@pytest.mark.parametrize("count", [1, 45])
def test_gather_inputs_of_other_sizes(bench, count, shape):
    images = random_inputs(bench, "uint8", 50, *shape)
    check_gather(bench, images, count, Tick(epoch=2, position=5), AUGMENTATIONS["all_reflected"])


@pytest.mark.parametrize("dtype", ["uint8", "float"])
@pytest.mark.parametrize("features", [1, 13, 300])
def test_gather_inputs_of_vectors(bench, features, dtype):
    check_gather(bench, random_inputs(bench, dtype, 20, features), 6, Tick(position=14), None)


@pytest.mark.parametrize("least", [0.1, 1.0])
def test_a_crop_is_pytorchs_bilinear_sample_of_its_box(torch, backend, bench, least):
    images, change = random_inputs(bench, "uint8", 6, 9, 7, 3), Augment(True, crop=least)
    boxes = []
    for row in range(6):
        u = [bits(KEY, 2, row, i) / 2**32 for i in range(9)]
        area, ratio = least + (1 - least) * u[5], (4 / 3) ** (2 * u[6] - 1)
        high, wide = min((area / ratio) ** 0.5, 1), min((area * ratio) ** 0.5, 1)
        sign = -1 if bits(KEY, 2, row, 0) % 2 else 1
        # From −1 to 1 across the image: the box's half-sizes and its centre.
        boxes.append(
            [[sign * wide, 0, (2 * u[8] - 1) * (1 - wide)], [0, high, (2 * u[7] - 1) * (1 - high)]]
        )
    x, sample = torch.from_numpy(images / 255).permute(0, 3, 1, 2), torch.nn.functional
    grid = sample.affine_grid(torch.tensor(boxes, dtype=x.dtype), x.shape, align_corners=False)
    expected = sample.grid_sample(x, grid, padding_mode="border", align_corners=False)
    arrays = images, np.arange(6, dtype=np.int32), np.full(3, 1 / 255), np.zeros(3)
    images, order, scale, offset = map(bench.input, arrays)
    clock = backend.clock(Tick(epoch=2))
    batch = backend.gather_inputs(images, order, 6, clock, scale, offset, change, KEY)
    bench.check(batch, expected.permute(0, 2, 3, 1).numpy())


# The emulator would fill all of the two billion bytes, which takes too long for every run.
@pytest.mark.parametrize("backend", ["numpy", "kernels", "gpu"], indirect=True)
def test_gather_inputs_reaches_past_two_billion_values(backend, bench):
    images = np.zeros((2**31 // 3072 + 2, 32, 32, 3), np.uint8)  # untouched pages cost nothing
    images[-1] = random_inputs(bench, "uint8", 32, 32, 3)
    order, scale, offset = map(bench.input, (np.int32([len(images) - 1]), np.ones(3), np.zeros(3)))
    clock = backend.clock(Tick())
    batch = backend.gather_inputs(backend.upload(images), order, 1, clock, scale, offset, None)
    bench.check_exactly(batch, images[-1:])


@pytest.mark.parametrize(("position", "count"), [(0, 1), (7, 293), (299, 1)])
def test_gather_targets(backend, bench, position, count):
    order = bench.rng.permutation(300).astype(np.int32)
    labels, values = bench.rng.integers(2**31, size=300, dtype=np.int32), bench.normal(300, 7)
    rows, clock = order[position : position + count], backend.clock(Tick(position=position))

    def gather(targets):
        return backend.gather_targets(bench.input(targets), bench.input(order), count, clock)

    np.testing.assert_array_equal(backend.download(gather(labels)), labels[rows], strict=True)
    bench.check_exactly(gather(values), values[rows])


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(1, 1), (9, 37), (3, 5, 4, 7), (11, 12_001)], ids=shape_name)
def test_dropout_keeps_the_values_that_its_key_picks(backend, bench, shape, rate):
    x, tick = bench.normal(*shape), Tick(step=4, epoch=2, position=96)
    expected = np.zeros_like(x)
    for i, sample in enumerate(x):
        draws = random_bits(bits(KEY, tick.epoch, tick.position + i), np.arange(sample.size))
        kept = draws.reshape(sample.shape) >= int(rate * 2**32)
        expected[i][kept] = sample[kept] / (1 - rate)
    bench.check(backend.dropout(bench.input(x), rate, KEY, backend.clock(tick)), expected)


@pytest.mark.parametrize("shape", [(9, 1), (12, 5, 4, 7)], ids=shape_name)
def test_dropout_of_whole_samples_follows_their_first_value(backend, bench, shape):
    x, tick = bench.normal(*shape), Tick(epoch=2, position=96)
    kept = [bits(KEY, tick.epoch, tick.position + i, 0) >= 2**31 for i in range(len(x))]
    assert 0 < sum(kept) < len(x)
    y = backend.dropout(bench.input(x), 0.5, KEY, backend.clock(tick), whole_samples=True)
    bench.check(y, [2 * sample * keep for sample, keep in zip(x, kept, strict=True)])


def test_dropout_drops_its_share_whatever_the_size_of_the_batch(backend, bench):
    ones = bench.input(np.ones((8, 2500)))
    whole = backend.download(backend.dropout(ones, 0.3, KEY, backend.clock(Tick(position=8))))
    assert np.mean(whole == 0) == pytest.approx(0.3, abs=0.015)  # over four standard deviations
    half = backend.dropout(ones[4:], 0.3, KEY, backend.clock(Tick(position=12)))
    bench.check_exactly(half, whole[4:])
