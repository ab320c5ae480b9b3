import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from cnnlab.data.images import listing
from cnnlab.support.errors import InputError
from tests.data.loading import read_image

NOISE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


def find_images(folder):
    return [file for file in listing.find_files(folder) if listing.is_image(file)]


@pytest.fixture
def save(tmp_path):
    def save(picture, name="a.png", **options):
        if isinstance(picture, np.ndarray):
            picture = Image.fromarray(picture)
        picture.save(tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", ["a.png", "a.PNG", "a.bmp", "a.tif", "a.ppm", "a.webp", "a.gif"])
def test_an_image_of_the_right_size_is_left_bit_for_bit(save, name):
    path = save(NOISE, name, lossless=True)
    assert_array_equal(read_image(path, (6, 8, 3)), NOISE, strict=True)


@pytest.mark.parametrize("channels", [1, 3])
def test_greyscale_fills_every_channel(save, channels):
    read = read_image(save(NOISE[..., 0]), (6, 8, channels))
    assert_array_equal(read, NOISE[..., :1].repeat(channels, axis=2), strict=True)


@pytest.mark.parametrize("channels", [1, 3])
def test_lab_colours_are_converted(save, channels):
    path = save(Image.new("RGB", (8, 6), (90, 90, 90)).convert("LAB"), "a.tif")
    assert_allclose(read_image(path, (6, 8, channels)), 90, atol=2)


def test_colour_becomes_its_brightness(save):
    read = read_image(save(NOISE), (6, 8, 1))
    assert_allclose(read[..., 0], NOISE @ [0.299, 0.587, 0.114], atol=0.51)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_undone(save, name, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save(np.rot90(NOISE, turns), name, exif=exif, lossless=True)
    assert_array_equal(read_image(path, (6, 8, 3)), NOISE)


def test_a_large_photo_taken_sideways_is_upright(save):
    scene = np.full((600, 400, 3), GREEN, np.uint8)
    scene[:300] = BLUE
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    read = read_image(save(np.rot90(scene), "a.JPG", exif=exif), (8, 8, 3))
    assert_allclose(read[0], [BLUE] * 8, atol=4)
    assert_allclose(read[-1], [GREEN] * 8, atol=4)


def test_cmyk(save):
    path = save(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpg")
    assert_allclose(read_image(path, (1, 1, 3)), [[RED]], atol=2)


def test_transparency_is_on_white(save):
    pixels = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [*RED, 255]]], np.uint8)
    assert_array_equal(read_image(save(pixels), (1, 3, 3)), [[WHITE, (127,) * 3, RED]])


def test_a_palette_with_a_transparent_colour(save):
    picture = Image.frombytes("P", (3, 1), bytes([2, 0, 1]))
    picture.putpalette([*RED, *GREEN, *BLUE])
    read = read_image(save(picture, transparency=1), (1, 3, 3))
    assert_array_equal(read, [[BLUE, RED, WHITE]])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bits_are_scaled_not_clipped(save, name):
    path = save(np.array([[0, 300, 25700, 65535]], np.uint16), name)
    assert read_image(path, (1, 4, 1)).ravel().tolist() == [0, 1, 100, 255]


def test_16_bits_with_a_transparent_grey(save):
    path = save(np.array([[0, 25700]], np.uint16), transparency=0)
    assert read_image(path, (1, 2, 1)).ravel().tolist() == [255, 100]


@pytest.mark.parametrize("value", [np.float32(0.5), np.int32(70_000), np.int32(-1)])
def test_pixels_without_a_known_white_are_refused(save, value):
    with pytest.raises(InputError, match=r"a\.tif.*neither 8-bit nor 16-bit"):
        read_image(save(np.full((2, 2), value), "a.tif"), (2, 2, 1))


@pytest.mark.parametrize("tall", [False, True])
@pytest.mark.parametrize("side", [10, 80])
def test_it_is_scaled_to_cover_and_cropped_to_the_centre(save, side, tall):
    """A pixel's red is its x and its green its y, so the result shows where it was taken from."""
    y, x = np.mgrid[:40, :120].astype(np.uint8)
    ramps = np.dstack([x, y, 0 * x])
    read = read_image(save(ramps.swapaxes(0, 1) if tall else ramps), (side, side, 3))
    read = read.swapaxes(0, 1) if tall else read
    centres = (np.arange(side) + 0.5) * 40 / side - 0.5
    assert_allclose(read[0, :, 0], 40 + centres, atol=1)
    assert_allclose(read[:, 0, 1], centres, atol=1)


def test_shrinking_averages_fine_detail(save):
    chessboard = (np.indices((64, 64)).sum(axis=0) % 2 * 255).astype(np.uint8)
    assert_allclose(read_image(save(chessboard), (8, 8, 1)), 127.5, atol=2)


@pytest.mark.parametrize("shape", [(6, 8, 2), (6, 8, 4), (48,)])
def test_only_colour_and_greyscale_can_be_asked_for(save, shape):
    with pytest.raises(InputError, match=r"model\.input must be"):
        read_image(save(NOISE), shape)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(InputError, match=r"huge\.pgm.*more than 80,000,000 pixels"):
        read_image(tmp_path / "huge.pgm", (8, 8, 3))


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.bmp", "a.gif"])
def test_a_cut_file_is_named(save, name):
    path = save(NOISE.repeat(8, axis=0).repeat(8, axis=1), name)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(InputError, match=f"Cannot read the image .*{name}"):
        read_image(path, (8, 8, 3))


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "is empty"), (b"<html>", "not an image"), (None, "No such file")]
)
def test_a_file_without_an_image_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=f"a.jpg.*{cause}"):
        read_image(tmp_path / "a.jpg", (8, 8, 3))


def test_heic_without_its_package_names_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"(?s)a\.HEIC.*pip install pillow-heif"):
        read_image(tmp_path / "a.HEIC", (8, 8, 3))


def test_heic_registers_its_package_with_pillow(save, monkeypatch):
    calls = []
    package = SimpleNamespace(register_heif_opener=lambda: calls.append("registered"))
    monkeypatch.setitem(sys.modules, "pillow_heif", package)
    read_image(save(NOISE, "a.heic", format="PNG"), (6, 8, 3))
    assert calls == ["registered"]


def test_images_are_found_in_order_and_litter_is_not(tmp_path):
    root = tmp_path / ".hidden-itself"
    wanted = ["a.JPG", "b/c/d.webp", "b/e.HEIC", "f.png/g.jpeg", "γάτα.png"]
    litter = ["._a.png", ".DS_Store", "Thumbs.db", "__MACOSX/a.png", "b/.ipynb_checkpoints/a.png"]
    for name in [*litter, "notes.txt", *reversed(wanted)]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    assert find_images(root) == [root / name for name in wanted]


def test_links_are_followed_but_not_in_circles(tmp_path):
    for name in ("photos", "store"):
        (tmp_path / name).mkdir()
    (tmp_path / "store" / "a.png").touch()
    (tmp_path / "photos" / "more").symlink_to(tmp_path / "store")
    assert find_images(tmp_path / "photos") == [tmp_path / "photos" / "more" / "a.png"]
    (tmp_path / "store" / "back").symlink_to(tmp_path / "photos")
    with pytest.raises(InputError, match="back is a link back"):
        find_images(tmp_path / "photos")
