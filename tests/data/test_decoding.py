"""What files declare about their pixels, odd metadata, and data.fit and data.white_level."""

import json
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps, PngImagePlugin

import cnnlab
from cnnlab.data.images import decoding
from cnnlab.data.images.reading import Fitting
from cnnlab.support.errors import RunError
from tests.data.loading import read_image
from tests.running import command

pytestmark = pytest.mark.filterwarnings("error")

GREYS = np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8)


def tiff(values, bits, photometric, order):
    """Written by the specification, since Pillow saves few of these."""
    if bits == 12:
        pixels = np.packbits(values[..., None] >> np.arange(11, -1, -1) & 1).tobytes()
    else:
        pixels = values.astype(f"{order}u{bits // 8}").tobytes()
    tags = {256: 8, 257: 6, 258: bits, 259: 1, 262: photometric, 273: 8, 277: values.size // 48}
    tags |= {278: 6, 279: len(pixels)}
    table = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, v, 0) for tag, v in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    Path("a.tif").write_bytes(start + pixels + struct.pack(f"{order}H", 9) + table + bytes(4))
    return Path("a.tif")


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def deep_png(values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 8, 6, 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    parts = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + parts)
    return Path("a.png")


def pgm(values, maxval):
    Path("a.pgm").write_bytes(b"P5 8 6 %d\n" % maxval + values.astype(">u2").tobytes())
    return Path("a.pgm")


def at_depth(greys, white):
    return np.rint(greys / 255 * white).astype(np.int64)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_a_tiff_looks_the_same_however_it_is_stored(bits, white_is_zero, order):
    values = at_depth(255 - GREYS if white_is_zero else GREYS, 2**bits - 1)
    path = tiff(values, bits, 0 if white_is_zero else 1, order)
    assert_array_equal(read_image(path, (6, 8, 1))[..., 0], GREYS)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.tif", "lzw.tif", "deep.tif", "a.png"])
def test_every_orientation(name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    stored = Image.fromarray(GREYS.astype(np.uint16) * 257 if name == "deep.tif" else GREYS)
    stored.save(name, exif=exif, **{"compression": "tiff_lzw"} if name == "lzw.tif" else {})
    noted = Image.fromarray(GREYS)
    noted.info["exif"] = exif.tobytes()
    upright = np.asarray(ImageOps.exif_transpose(noted))
    assert_array_equal(read_image(Path(name), (*upright.shape, 1))[..., 0], upright)


@pytest.mark.parametrize(
    "write",
    [
        deep_png,
        lambda v: deep_png(np.dstack([v] * 3)),
        lambda v: tiff(v, 16, 1, "<"),
        lambda v: tiff(v, 12, 1, "<"),
        lambda v: tiff(np.dstack([v] * 3), 16, 2, "<"),
        lambda v: tiff(np.dstack([v] * 3), 16, 2, ">"),
        lambda v: pgm(v, 65535),
        lambda v: pgm(v, 4095),
    ],
)
def test_the_white_level_is_one_of_the_stored_values(write):
    read = read_image(write(at_depth(GREYS, 1000)), (6, 8, 3), Fitting(white_level=1000))
    assert_array_equal(read, np.dstack([GREYS] * 3))


def test_a_white_level_clips_and_leaves_8_bit_files_alone():
    Image.fromarray(GREYS).save("b.png")
    read = read_image(deep_png(at_depth(GREYS, 255)), (6, 8, 1), Fitting(white_level=51))
    assert_array_equal(read[..., 0], np.minimum(GREYS.astype(int) * 5, 255))
    assert_array_equal(read_image(Path("b.png"), (6, 8, 1), Fitting(white_level=51))[..., 0], GREYS)


ODD_EXIF = struct.pack("<IHHHIIHHII", 8, 2, 274, 3, 1, 6, 282, 10, 1, 38) + bytes(4) + b"\xff" * 4


@pytest.mark.parametrize(
    "segment",
    [
        b"\xe1Exif\0\0II*\0" + ODD_EXIF + bytes(4),
        b"\xe0JFIF",
        b"\xe2ICC_PROFILE\0",
        b"\xe2MPF\0nonsense",
        b"\xedPhotoshop 3.0\x008BIM\x04",
    ],
)
def test_a_sideways_jpeg_with_a_damaged_note_is_read_upright(segment):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(GREYS)).save(
        "a.jpg", quality=100, exif=b"" if b"Exif" in segment else exif
    )
    good = Path("a.jpg").read_bytes()
    odd = b"\xff" + segment[:1] + struct.pack(">H", len(segment) + 1) + segment[1:]
    Path("a.jpg").write_bytes(good[:2] + odd + good[2:])
    assert_allclose(read_image(Path("a.jpg"), (6, 8, 1))[..., 0], GREYS, atol=2)


@pytest.mark.parametrize(
    "note",
    [
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))),
        chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))),
        chunk(b"tEXt", b"wrong\0checksum")[:-1] + b"?",
        chunk(b"pHYs", b"short"),
        chunk(b"eXIf", b"nonsense"),
    ],
    ids=lambda note: note[4:8].decode(),
)
def test_a_png_with_a_long_or_damaged_note(note):
    Image.fromarray(GREYS).save("a.png")
    good = Path("a.png").read_bytes()
    Path("a.png").write_bytes(good[:33] + note + good[33:])
    assert_array_equal(read_image(Path("a.png"), (6, 8, 1))[..., 0], GREYS)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_200_megapixel_jpeg_is_predicted_within_500_mb():
    Image.new("L", (16320, 12240), 90).save("a.jpg", quality=30)
    cnnlab.Model(["global_avgpool", {"dense": 2}], (1024, 1024, 3)).save("m.safetensors")
    program = (
        "import cnnlab; model = cnnlab.load('m.safetensors', 'numpy');"
        "print(list(cnnlab.predict_files(model, 'a.jpg')), open('/proc/self/status').read())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(re.search(r"VmHWM:\s+(\d+) kB", done.stdout)[1]) < 500_000


def test_running_out_of_memory_is_not_blamed_on_the_file(monkeypatch):
    def fail(picture):
        raise MemoryError

    monkeypatch.setattr(decoding, "_on_white", fail)
    with pytest.raises(RunError, match=r"Out of memory while decoding a\.png"):
        read_image(deep_png(GREYS), (6, 8, 1))


def test_each_way_to_fit():
    wide = np.repeat(np.uint8([[50, 100, 150, 200]]), 20, axis=1).repeat(20, axis=0)  # 20×80
    Image.fromarray(wide).save("a.png")
    crop, pad, stretch = (
        read_image(Path("a.png"), (20, 20, 1), Fitting(fit))[..., 0]
        for fit in ("crop", "pad", "stretch")
    )
    assert_array_equal(crop, wide[:, 30:50])
    assert_array_equal(stretch[:, 2::5], [[50, 100, 150, 200]] * 20)
    assert_array_equal(pad[7:12], stretch[7:12])
    assert not pad[:7].any() and not pad[12:].any()
    Image.new("L", (1, 500), 9).save("thread.png")
    assert read_image(Path("thread.png"), (4, 4, 1), Fitting("pad")).sum() == 4 * 9


def long_or_dim(key, label, number):
    if key == "white_level":
        return np.full((8, 8), 30 + 70 * label + number, np.uint16)
    pixels = np.full((8, 48), 100 + number, np.uint8)
    pixels[:, :8] = 255 * label
    return pixels


@pytest.mark.parametrize("key", ["fit", "white_level"])
def test_a_run_reads_long_or_dim_images_in_the_way_that_suits_them(capsys, key, monkeypatch):
    onnx = pytest.importorskip("onnx")
    for label, number in np.ndindex(2, 4):
        for folder, offset in ("photos", 0), ("more", 4):
            Path(f"{folder}/{label}").mkdir(parents=True, exist_ok=True)
            pixels = long_or_dim(key, label, number + offset)
            Image.fromarray(pixels).save(f"{folder}/{label}/{number}.png")
    Path("c.yaml").write_text(
        "data: {name: folder, path: photos}\nmodel: {input: [8, 8, 1], layers: [flatten, dense: 2]}"
        "\noptimizer: {name: adam, lr: 0.05}\ntrain: {epochs: 20}"
    )
    undone = {"fit": "data.fit=crop", "white_level": "data.white_level=65535"}[key]
    err = command(capsys, "train", "--config", "c.yaml", "--epochs", 1, "--set", undone).err
    remedy = re.search(rf"note: .*--set (data\.{key}=(\w+))", err)
    err = command(capsys, "train", "--config", "c.yaml", "--output", "run").err
    assert "note:" not in err
    with monkeypatch.context() as patch:  # nothing is decoded again
        patch.delattr("cnnlab.data.images.reading.read")
        assert command(capsys, "train", "--config", "c.yaml", "--epochs", 1).status == 0
        assert cnnlab.fit("c.yaml", {"train.epochs": 21}, "run", resume=True).result["epochs"] == 21

    done = command(capsys, "predict", "run", "photos", "--json")
    assert [row["predictions"][0]["class"] for row in json.loads(done.out)] == list("00001111")
    assert "note:" not in done.err
    assert cnnlab.evaluate_folder(cnnlab.load("run"), "more")["accuracy"] == 1
    assert (
        "accuracy 50"
        in command(capsys, "evaluate", "run", "--set", "data.path=more", "--set", undone).out
    )
    assert command(capsys, "export", "run", "--output", "m.onnx").status == 0
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load("m.onnx").metadata_props}
    assert str(metadata["resize"][key]) == remedy[2]


def test_a_masks_class_numbers_survive_16_bits_of_colour():
    numbers = np.arange(48).reshape(6, 8, 1).repeat(3, axis=2)
    assert_array_equal(decoding.as_stored(deep_png(numbers))[0], numbers)
