import errno
import io
import os
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from cnnlab.data.images import decoding, reading
from cnnlab.support.errors import InputError, RunError
from tests.data.loading import load_folder

SHAPE = (4, 6, 3)
ALL = ([0, 1, 2], ["1.png", "2.png", "3.png"])


@pytest.fixture
def path(photos):
    return photos("a/1.png", "a/2.png", "b/3.png")


@pytest.fixture
def load(path, monkeypatch):
    """Gives each image's grey, and the names of the files that had to be decoded."""
    decoded, read_image = [], reading.read

    def watched(file, shape, fitting):
        decoded.append(file.name)
        return read_image(file, shape, fitting)

    def load(shape=SHAPE):
        decoded.clear()
        x = np.asarray(load_folder(path, shape).train.x)
        assert x.shape[1:] == shape
        return x.mean(axis=(1, 2, 3)).tolist(), sorted(decoded)

    monkeypatch.setattr(reading, "read", watched)
    return load


@pytest.fixture
def kept(tmp_path):
    return lambda: sorted((tmp_path / "data" / "decoded").iterdir())


def test_images_are_decoded_once_and_kept_apart_from_their_folder(path, load, kept):
    before = sorted(path.rglob("*"))
    assert load() == ALL
    [cache] = kept()
    written = cache.stat().st_ino
    assert load() == ([0, 1, 2], [])
    assert cache.stat().st_ino == written
    assert sorted(path.rglob("*")) == before


def test_only_added_renamed_and_changed_files_are_decoded(path, photos, load, kept):
    load()
    photos("a/0.png")
    assert load() == ([3, 0, 1, 2], ["0.png"])
    (path / "a/1.png").unlink()
    assert load() == ([3, 1, 2], [])
    (path / "a/0.png").rename(path / "b/4.png")
    assert load() == ([1, 2, 3], ["4.png"])
    photos("a/2.png")
    assert load() == ([4, 2, 3], ["2.png"])
    assert len(kept()) == 1


@pytest.mark.parametrize(("side", "seconds"), [(8, 1000), (9, 0)])
def test_a_new_time_or_a_new_size_is_enough(path, load, side, seconds):
    def save(grey, side, seconds):
        Image.new("L", (side, side), grey).save(path / "a/1.png", "BMP")
        os.utime(path / "a/1.png", (seconds, seconds))

    save(50, 8, 0)
    load()
    save(60, side, seconds)
    assert load() == ([60, 1, 2], ["1.png"])


def test_another_input_size_or_decoder_replaces_the_cache(load, kept, monkeypatch):
    load()
    assert load((6, 4, 3)) == ALL
    monkeypatch.setattr(reading, "VERSION", reading.VERSION + 1)
    assert load((6, 4, 3)) == ALL
    monkeypatch.setattr("PIL.__version__", "99")
    assert load((6, 4, 3)) == ALL
    assert len(kept()) == 1


def test_folders_of_the_same_name_have_a_cache_each(path, load, tmp_path):
    load()
    other = tmp_path / "other" / path.name
    (other / "a").mkdir(parents=True)
    Image.new("L", (1, 1)).save(other / "a" / "1.png")
    load_folder(other, SHAPE)
    assert load() == ([0, 1, 2], [])


@pytest.mark.parametrize(
    "damage",
    [
        *(slice(size) for size in (0, 3, 72, 80, 216, -9, -8, -1)),
        slice(72, None),  # a whole image is missing, but the index is not
    ],
)
def test_a_cut_cache_is_rebuilt(load, kept, damage):
    load()
    [cache] = kept()
    cache.write_bytes(cache.read_bytes()[damage])
    assert load() == ALL


def test_an_unreadable_file_does_not_waste_the_decoding_of_the_others(path, photos, load):
    (path / "a/2.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"2\.png"):
        load()
    photos("a/2.png")
    assert load() == ([0, 3, 2], ["2.png"])


def test_a_file_that_becomes_readable_unchanged_is_not_left_blank(path, load, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "MAX_PIXELS", 1)
        with pytest.raises(InputError, match="3 of the 3"):
            load()
    assert load()[0] == [0, 1, 2]


def test_a_broken_link_is_named(path, load):
    (path / "a/gone.png").symlink_to(path / "nowhere")
    with pytest.raises(InputError, match=r"gone\.png: No such file"):
        load()


@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), RunError, "(?s)No space left.*CNNLAB_DATA"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_failed_write_leaves_the_old_cache(
    photos, load, kept, monkeypatch, failure, error, message
):
    def fail(descriptor):
        raise failure

    load()
    photos("b/4.png")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(error, match=message):
            load()
    assert len(kept()) == 1
    assert load() == ([0, 1, 2, 3], ["4.png"])


def test_a_killed_runs_draft_is_removed_and_a_running_ones_is_not(photos, load, kept):
    load()
    [cache] = kept()
    killed, running = cache.with_suffix(".1.partial"), cache.with_suffix(".2.partial")
    killed.touch()
    running.touch()
    os.utime(killed, (0, 0))
    photos("b/4.png")
    load()
    assert kept() == [running, cache]


def test_two_runs_at_once_each_get_their_own_size(path, kept, monkeypatch):
    both_writing, read_image, waited = threading.Barrier(2), reading.read, set()

    def meet(file, shape, fitting):
        if file.name == "3.png" and shape not in waited:
            waited.add(shape)
            both_writing.wait(timeout=60)
        return read_image(file, shape, fitting)

    monkeypatch.setattr(reading, "read", meet)
    shapes = [SHAPE, (5, 5, 1)]
    with ThreadPoolExecutor(2) as pool:
        datasets = list(pool.map(load_folder, [path, path], shapes))
    for data, shape in zip(datasets, shapes, strict=True):
        assert [image.tolist() for image in data.train.x[:]] == [
            np.full(shape, grey).tolist() for grey in range(3)
        ]
    assert len(kept()) == 1


@pytest.mark.parametrize(
    ("place", "message"), [("file/data", "Cannot keep decoded"), ("photos/data", "lies within")]
)
def test_an_unfit_data_folder_is_explained(load, tmp_path, monkeypatch, place, message):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CNNLAB_DATA", str(tmp_path / place))
    with pytest.raises(InputError, match=f"(?s){message}.*CNNLAB_DATA"):
        load()


def test_decoding_holds_only_a_few_images_at_once(photos, monkeypatch):
    monkeypatch.setenv("CNNLAB_THREADS", "2")
    path, shape = photos(*(f"a/{number}.png" for number in range(250))), (128, 128, 3)
    load_folder(path, (4, 4, 3))  # what this imports is no image
    tracemalloc.start()
    try:
        x = load_folder(path, shape).train.x
        assert tracemalloc.get_traced_memory()[1] < np.prod(x.shape) / 4
    finally:
        tracemalloc.stop()
    assert sorted(x[:][:, 0, 0, 0]) == list(range(250))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_on_a_terminal_only(load, monkeypatch, terminal):
    class Output(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", Output())
    load()
    assert ("decoding" in sys.stderr.getvalue()) == terminal
