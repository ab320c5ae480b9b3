"""What the values in masks' files mean, however they are stored, and that masks stay on disk."""

import io
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import cnnlab
from cnnlab.data.dataset import Rows
from cnnlab.data.images import decoding, mask_values
from cnnlab.data.images.mask_values import Expected
from cnnlab.data.sources import DataSource
from tests.data.test_masks import save
from tests.running import command, write_tiny

COLOURS = np.array([[0, 0, 0], [0, 128, 192], [200, 30, 30]], np.uint8)
NAMES = ["#000000", "#0080c0", "#c81e1e"]
DOWN, ACROSS = np.indices((48, 64))
DISC = (DOWN - 22) ** 2 + (ACROSS - 18) ** 2 < 150
BAR = (ACROSS > 41) & (ACROSS < 58) & (DOWN > 9)
TRUTH = [(DISC + 2 * BAR).astype("u1"), (2 * BAR).astype("u1"), DISC.astype("u1")]
BINARY = [(mask == 1).astype("u1") for mask in TRUTH]


def write(encode, truth=TRUTH, suffix="png", folder="set", **options):
    for n, mask in enumerate(truth):
        save(f"{folder}/images/{n}.png", COLOURS[mask] + np.uint8(len(folder)))
        save(f"{folder}/masks/{n}.{suffix}", encode(mask), **options)


def read(expected=Expected(is_open=True), size=(48, 64), **keys):  # noqa: B008
    source = DataSource.parse({"name": "masks", "path": "set", **keys})
    source.expected_masks = expected
    return source.read((*size, 3))


def greys(*levels, dtype=np.uint8):
    return lambda mask: np.array(levels, dtype)[mask]


def paletted(indices, palette):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(palette).tolist())
    return picture


def optimised(palette):
    """As OptiPNG stores a mask: with only the colours in use, here the last class first."""

    def encode(mask):
        used = np.unique(mask)[::-1]
        return paletted(np.searchsorted(-used.astype(int), -mask.astype(int)), palette[used])

    return encode


def as_grey(*levels):
    return np.repeat(levels, 3).reshape(-1, 3)


def with_own_palette(mask):
    return paletted(mask, np.random.default_rng(mask.sum()).integers(256, size=(256, 3)))


def smoothed(encode):
    """Drawn at another size, and resampled as a photo would be."""
    return lambda mask: (
        Image.fromarray(encode(mask)).resize((150, 110), Image.BILINEAR).resize((64, 48))
    )


def resaved(mask):
    file = io.BytesIO()
    Image.fromarray(mask * 255).save(file, "JPEG")
    return Image.open(file)


@pytest.mark.parametrize(
    ("encode", "suffix", "values", "colours"),
    [
        (greys(0, 1, 2), "png", [0, 1, 2], None),
        (greys(1, 2, 3), "png", [1, 2, 3], None),
        (greys(0, 128, 255), "png", [0, 128, 255], None),
        (greys(0, 38, 75), "gif", [0, 38, 75], None),
        (greys(0, 1000, 65535, dtype="u2"), "png", [0, 1000, 65535], None),
        (greys(100, 200, 7100, dtype=">u2"), "tif", [100, 200, 7100], None),
        (greys(0, 1, 2, dtype="f4"), "tif", [0, 1, 2], None),
        (lambda mask: COLOURS[mask], "bmp", NAMES, NAMES),
        (lambda mask: COLOURS[mask], "gif", NAMES, NAMES),
        (lambda m: np.dstack([COLOURS[m] | (m == 0)[..., None], m * 127 | (m > 0) * np.uint8(255)]),
         "png", NAMES, NAMES),
        (lambda m: np.dstack([COLOURS[m], greys(0, 255, 102)(m)]), "png", NAMES, NAMES),
        (lambda m: np.dstack([greys(255, 90, 180)(m), greys(0, 255, 255)(m)]),
         "png", [0, 90, 180], None),
        (lambda m: np.dstack([m, m, m, m]), "png", [0, 1, 2], None),
        (lambda m: np.dstack([m, m, m, m * 0]), "png", [0, 1, 2], None),
        (lambda m: np.dstack([m * 0 + 255, m]), "png", [0, 1, 2], None),
        (lambda mask: paletted(mask, COLOURS[::-1]), "png", [0, 1, 2], NAMES[::-1]),
        (lambda mask: paletted(mask, as_grey(255, 0, 128)), "png", [0, 1, 2],
         ["#ffffff", "#000000", "#808080"]),
        (optimised(COLOURS), "png", NAMES, NAMES),
        (optimised(as_grey(0, 1, 2)), "png", [0, 1, 2], None),
        (optimised(as_grey(0, 100, 200)), "png", [0, 100, 200], None),
    ],
)  # fmt: skip
@pytest.mark.parametrize("expected", [Expected(is_open=True), Expected(classes=3)])
def test_every_exact_encoding_gives_the_same_classes(encode, suffix, values, colours, expected):
    write(encode, suffix=suffix)
    data = read(expected)
    np.testing.assert_array_equal(data.train.y, TRUTH)
    assert (data.mask_values, data.mask_colours) == (values, colours)
    again = read(Expected(classes=3, values=values, colours=colours))
    np.testing.assert_array_equal(again.train.y, TRUTH)


def test_indices_count_where_each_file_has_a_full_palette_of_its_own():
    write(with_own_palette)
    np.testing.assert_array_equal(read().train.y, TRUTH)


@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask == 1,
        lambda mask: np.dstack([mask * 0] * 3 + [mask * 255]),
        lambda mask: np.dstack([mask * 0 + 255, mask * 255]),
        lambda mask: np.dstack([255 - mask * 255, mask * 255]),
        greys(0, 65535, dtype="u2"),
    ],
)
def test_two_classes_with_an_empty_and_a_full_mask(encode):
    truth = [*BINARY, np.ones_like(BINARY[0])]
    write(encode, truth)
    np.testing.assert_array_equal(read().train.y, truth)


@pytest.mark.parametrize(
    ("encode", "truth", "suffix"),
    [
        (lambda mask: np.dstack([mask * 255] * 3), BINARY, "jpg"),
        (greys(0, 255), [(DOWN == ACROSS).astype("u1")], "jpg"),
        (greys(0, 128, 255), TRUTH, "jpg"),
        (lambda mask: COLOURS[mask], TRUTH, "jpg"),
        (greys(0, 255), BINARY, "webp"),
        (resaved, BINARY, "png"),
        (smoothed(greys(0, 255)), BINARY, "png"),
        (smoothed(greys(0, 128, 255)), TRUTH, "png"),
        (smoothed(lambda mask: COLOURS[mask]), TRUTH, "png"),
    ],
)
def test_blurred_pixels_go_to_their_class(encode, truth, suffix):
    write(encode, truth, suffix)
    data = read()
    assert len(data.mask_values) == np.max(truth) + 1 and "Blurred" in data.notes[-1]
    assert (np.asarray(data.train.y) != truth).mean() < 0.002
    again = read(Expected(values=data.mask_values, colours=data.mask_colours))
    np.testing.assert_array_equal(again.train.y, data.train.y)


@pytest.mark.parametrize("radius", [5, 9])
def test_a_soft_edge_is_cut_half_way(radius):
    truth = np.repeat([[0] * 50 + [1] * 78], 48, axis=0).astype("u1")
    write(lambda m: Image.fromarray(m * 255).filter(ImageFilter.GaussianBlur(radius)), [truth])
    np.testing.assert_array_equal(read(size=truth.shape).train.y, [truth])


@pytest.mark.parametrize(
    ("encode", "expected", "keys", "values", "labels"),
    [
        (greys(0, 1, 11), Expected(11, is_open=True), {}, [0, 1], [0, 1, 255]),
        (greys(0, 1, 2), Expected(0, is_open=True), {}, [1, 2], [255, 0, 1]),
        (greys(0, 1, -1, dtype="i4"), Expected(-1, is_open=True), {}, [0, 1], [0, 1, 255]),
        (greys(0, 3, 255), Expected(is_open=True), {}, [0, 1, 2, 3], [0, 3, 255]),
        (greys(1, 2, 3), Expected(classes=4), {}, [0, 1, 2, 3], [1, 2, 3]),
        (greys(1, 2, 3), Expected(), {}, [0, 1, 2, 3], [1, 2, 3]),
        (greys(0, 20, 255), Expected(classes=21), {}, list(range(21)), [0, 20, 255]),
        (greys(0, 128, 255), Expected(classes=2), {}, [0, 128], [0, 1, 255]),
        (greys(7, 9, 255), Expected(), {"mask_values": ["255", 9, 7]}, [255, 9, 7], [2, 1, 0]),
        (lambda m: COLOURS[m], Expected(), {"mask_values": [[200, 30, 30], "#0080C0"],
         "mask_ignore": [0]}, NAMES[:0:-1], [255, 1, 0]),
    ],
)  # fmt: skip
def test_what_the_model_and_the_keys_settle(encode, expected, keys, values, labels):
    write(encode, TRUTH[:1], "tif")
    data = read(expected, **keys)
    assert data.mask_values == values
    np.testing.assert_array_equal(data.train.y, [np.array(labels)[TRUTH[0]]])


@pytest.mark.parametrize(
    ("encode", "keys", "message"),
    [
        (greys(0, 20, 255), {}, r"255 may be a class.*\[0, 20, 255\] or .*\[0, 20\]"),
        (greys(0, 254, 255), {}, r"255 may be a class.*\[0, 254, 255\]"),
        (greys(0, 1, 250), {}, r"250 may be a class.*mask_ignore"),
        (greys(0, 1, 65535, dtype="u2"), {}, r"65535 may be a class.*mask_ignore"),
        (greys(0, 128, 255), {"expected": Expected(2)}, r"ignores the value 2.*ignore.*\[255\]"),
        (lambda mask: COLOURS[mask], {"expected": Expected(1)}, "ignores the value 1.*#0080c0"),
        (greys(0, 1, 5), {"mask_values": [0, 1]}, r"0\.png has pixels of value 5.*mask_ignore"),
        (lambda mask: (ACROSS * 4).astype("u1"), {}, "The masks are soft"),
        (smoothed(greys(0, 128, 255)), {"mask_values": [0, 255]}, "pixels of value 128"),
        (lambda mask: COLOURS[mask], {"classes": ["a", "b", "c"]}, "which colour has which name"),
        (greys(0, 1, 2), {"classes": ["a", "b"]}, "value 2, which is past the classes 0 to 1"),
        (greys(0, 1, 2), {"mask_values": [0, "red"]}, r"mask_values\.1: 'red' is neither"),
        (greys(0, 1, 2), {"mask_values": [0, "#000000"]}, "listed twice"),
        (greys(0, 1, 2), {"mask_values": [0, 1, 2], "classes": ["a", "b"]}, "3 values for 2"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(encode, keys, message):
    write(encode)
    with pytest.raises(cnnlab.Error, match=message):
        read(**keys)


def test_a_palette_that_is_only_padded_to_its_full_length_is_read_by_its_colours():
    write(lambda mask: Image.fromarray(COLOURS[mask]).quantize(), TRUTH[1:], "tif")
    np.testing.assert_array_equal(read().train.y, TRUTH[1:])


def test_a_class_that_differs_from_file_to_file_is_refused():
    from matplotlib.image import imsave

    write(greys(0, 127, 200))
    save("set/masks/0.png", greys(0, 128, 200)(TRUTH[0]))
    with pytest.raises(cnnlab.Error, match=r"\[127,128\], but never together"):
        read()
    for n, mask in enumerate(TRUTH):
        imsave(f"set/masks/{n}.png", mask)
    with pytest.raises(cnnlab.Error, match="scales anew for each file"):
        read()
    for n, mask in enumerate(TRUTH):
        imsave(f"set/masks/{n}.png", mask, vmin=0, vmax=2)
    assert len(read().mask_values) == 3


def test_a_stack_of_pages_is_refused_but_not_a_preview():
    write(greys(0, 1, 2), suffix="tif", save_all=True, append_images=[Image.new("L", (8, 6))])
    np.testing.assert_array_equal(read().train.y, TRUTH)
    write(greys(0, 1, 2), suffix="tif", save_all=True, append_images=[Image.new("L", (64, 48))])
    with pytest.raises(cnnlab.Error, match="has several pages"):
        read()


def test_a_few_masks_that_have_255_for_the_others_1_are_refused():
    write(greys(0, 1), [BINARY[0]] * 4)
    save("set/masks/3.png", BINARY[0] * 255)
    with pytest.raises(cnnlab.Error, match="Some masks hold only 0 and 255"):
        read()
    save("set/masks/2.png", np.where(BAR, np.uint8(255), BINARY[0]))
    assert read().mask_values == [0, 1]


@pytest.mark.parametrize("levels", [(0, 1, 2), (0, 20, 255)])
def test_a_jpeg_is_refused_where_its_classes_lie_close(levels):
    write(greys(*levels), suffix="jpg")
    with pytest.raises(cnnlab.Error, match=r"0\.jpg is a JPEG"):
        read()


def train(output="run", **keys):
    layers = [{"conv": {"filters": 3, "kernel": 1}}]
    usual = {"data": {"name": "masks", "path": "set"}, "optimizer.lr": 0.3, "train.epochs": 12}
    usual |= {"model.layers": layers, "model.input": [48, 64, 3]}
    return cnnlab.fit(write_tiny(Path()), usual | keys, output)


def pixels_by_class(capsys, run, folder):
    done = command(capsys, "evaluate", run, "--set", f"data.path={folder}", "--json")
    assert done.status == 0, done.err
    return [row["samples"] for row in json.loads(done.out)["classes"]]


@pytest.mark.parametrize(
    ("learned", "other"),
    [
        (greys(0, 128, 255), greys(0, 128, 255)),
        (greys(0, 1, 2), optimised(as_grey(0, 1, 2))),
        (lambda mask: COLOURS[mask], optimised(COLOURS)),
        (lambda mask: paletted(mask, COLOURS), optimised(COLOURS)),
        (lambda mask: paletted(mask, COLOURS), lambda mask: COLOURS[mask]),
    ],
)
def test_a_model_keeps_the_meaning_where_a_class_is_absent(capsys, learned, other):
    write(learned)
    write(other, TRUTH[1:2], folder="other")
    write(other, TRUTH[1:2], folder="a third")
    train(**{"train.epochs": 1})
    counts = np.bincount(TRUTH[1].ravel()).tolist()
    assert pixels_by_class(capsys, "run", "other") == counts
    train("on", **{"model.weights": "run", "data.path": "other", "train.epochs": 1})
    assert pixels_by_class(capsys, "on", "a third") == counts
    assert command(capsys, "train", "--resume", "on", "--epochs", "2").status == 0


@pytest.mark.parametrize(
    ("encode", "keys"),
    [
        (greys(1, 2, 3), {"loss": {"name": "cross_entropy", "ignore": 0}}),
        (greys(2, 0, 1), {"data.mask_values": [2, 0, 1]}),
        (greys(0, 128, 255), {}),
        (lambda mask: COLOURS[mask], {}),
        (lambda mask: paletted(mask, COLOURS), {}),
    ],
)
def test_predicted_masks_serve_as_labels_alone_or_among_the_drawn(capsys, encode, keys):
    write(encode)
    write(encode, folder="other")
    model = train(**keys).model
    counts = np.bincount(np.ravel(TRUTH)).tolist()
    for n in range(len(TRUTH)):
        Path(f"other/masks/{n}.png").unlink()
        list(cnnlab.predict_files(model, f"other/images/{n}.png", output="other/masks"))
        assert pixels_by_class(capsys, "run", "other") == counts
        np.testing.assert_array_equal(read(path="other").train.y, TRUTH)


def test_padding_does_not_teach_a_model_that_255_is_no_label():
    write(greys(0, 255), BINARY)
    keys = {"model.layers": [{"conv": 2}], "model.input": [64, 64, 3], "data.fit": "pad"}
    model = train(**keys).model
    mask = np.pad(BINARY[0], (8, 8))[None, :, 8:-8]
    x = COLOURS[mask]
    assert model.evaluate(x, mask * 255) == model.evaluate(x, mask)


def test_a_value_that_the_model_never_met_is_named(capsys):
    write(greys(0, 128, 255))
    write(greys(0, 64, 255), folder="other")
    train(**{"train.epochs": 1})
    refused = command(capsys, "evaluate", "run", "--set", "data.path=other")
    assert refused.status == 2 and "value 64, which is not among" in refused.err


def test_an_ignored_value_does_not_hide_the_class_of_that_number(capsys):
    write(lambda mask: np.where(DOWN < 2, 0, mask + 1).astype("u1"))
    loss = {"name": "cross_entropy", "ignore": 0, "class_weights": "balanced"}
    model = train(loss=loss).model
    assert model.evaluate(COLOURS[TRUTH[0]][None], TRUTH[0][None])["mean_iou"] == 1
    assert model.evaluate(COLOURS[TRUTH[0]][None], TRUTH[0][None] * 0)["accuracy"] > 0.5


def test_a_new_head_gets_no_output_for_the_ignored_value():
    write(greys(0, 1, 2))
    train(**{"train.epochs": 1})
    write(greys(0, 1, 11))
    keys = {"model.weights": "run", "model.new_head": True, "loss.ignore": 11, "train.epochs": 1}
    model = train("new", loss={"name": "cross_entropy"}, **keys).model
    assert model.predict(COLOURS[TRUTH[0]][None]).shape[-1] == 2


def test_colours_may_be_typed_without_quotes(capsys):
    write(lambda mask: COLOURS[mask])
    train(**{"train.epochs": 1})
    keys = ["--set", "data.mask_values=[#c81e1e, #000000, '#0080c0']", "--split", "train"]
    rows = json.loads(command(capsys, "evaluate", "run", *keys, "--json").out)["classes"]
    assert [row["samples"] for row in rows] == np.bincount(np.ravel(TRUTH))[[2, 0, 1]].tolist()


# ---- Orientation ----

UPRIGHT = {3: lambda a: np.rot90(a, 2), 6: lambda a: np.rot90(a, -1), 8: np.rot90, 2: np.fliplr}


def photograph(name, orientation, mask):
    exif = Image.Exif()
    exif[274] = orientation
    save(f"set/images/{name}.jpg", COLOURS[TRUTH[0]], exif=exif)
    save(f"set/masks/{name}.png", mask)


@pytest.mark.parametrize("drawn_upright", [False, True])
def test_the_sizes_show_whether_masks_turn_with_their_photos(drawn_upright):
    for orientation, turn in UPRIGHT.items():
        photograph(orientation, orientation, turn(TRUTH[0]) if drawn_upright else TRUTH[0])
    data = read()
    for row, orientation in enumerate(sorted(UPRIGHT)):
        np.testing.assert_array_equal(data.train.y.wholes[row], UPRIGHT[orientation](TRUTH[0]))
    assert any("EXIF" in note for note in data.notes) != drawn_upright


def test_a_half_turn_alone_is_named():
    photograph("a", 3, TRUTH[0])
    data = read()
    np.testing.assert_array_equal(data.train.y, TRUTH[:1])
    assert any("EXIF orientation, but not their masks" in note for note in data.notes)


# ---- On disk ----


def test_no_mask_is_decoded_twice_whatever_it_is_taken_to_mean(monkeypatch):
    write(greys(0, 128, 255))
    read()
    monkeypatch.setattr(decoding, "as_stored", None)
    y = read(size=(24, 32), mask_values=[255, 128, 0]).train.take(np.array([2, 0])).y
    assert isinstance(y, Rows)
    np.testing.assert_array_equal(y, 2 - np.array(TRUTH)[[2, 0], 1::2, 1::2])
    np.testing.assert_array_equal(y.wholes[y.rows[0]], 2 - TRUTH[2])


def test_a_changed_mask_is_read_anew_and_a_damaged_one_may_be_skipped():
    write(greys(0, 1, 2))
    read()
    save("set/masks/0.png", TRUTH[2])
    Path("set/masks/1.png").write_bytes(b"no picture")
    np.testing.assert_array_equal(read(skip_unreadable=True).train.y, [TRUTH[2]] * 2)


def test_a_mask_that_is_saved_while_the_set_is_read_counts_the_next_time(monkeypatch):
    write(greys(0, 1, 2))
    decide = mask_values.decide

    def meanwhile(*arguments):
        save("set/masks/0.png", TRUTH[2])
        return decide(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(mask_values, "decide", meanwhile)
        read()
    np.testing.assert_array_equal(read().train.y[0], TRUTH[2])


def test_the_fingerprint_is_that_of_the_masks_in_memory():
    write(greys(0, 1, 2))
    data = read()
    checksum = zlib.crc32(np.asarray(data.train.x, "<f4").tobytes() + np.float32(TRUTH).tobytes())
    assert data.fingerprints()["data"] == f"3 samples with checksum {checksum:08x}"


def test_a_run_never_holds_all_masks(monkeypatch, reports):
    write(greys(0, 1, 2), [np.roll(TRUTH[0], n, axis=1) for n in range(40)])
    most = []
    fetch = Rows.__getitem__

    def counted(rows, some):
        if rows.ndim == 3:
            most.append(np.size(rows.rows[some]))
        return fetch(rows, some)

    monkeypatch.setattr(Rows, "__getitem__", counted)
    loss = {"name": "cross_entropy", "class_weights": "balanced"}
    train(loss=loss, **{"data.validation": 0.1, "train.epochs": 1, "train.batch_size": 4})
    assert 1 < max(most) <= 8
