"""Single steps of reading data, without a config around them."""

from cnnlab.data.images import decoding, reading
from cnnlab.data.sources import DataSource
from cnnlab.data.sources.base import Request


def source(name, path=None, classes=None, **options):
    return DataSource.parse({"name": name, "path": path, "classes": classes, **options})


def loaded(name, path=None, shape=(), **options):
    """All that the source holds, even if no model could be trained on it."""
    made = source(name, path, **options)
    return made.load(Request(shape, made.fitting))


def load_folder(path, shape, **options):
    return loaded("folder", path, shape, **options)


def load_npz(path):
    return loaded("npz", path)


def read_image(path, shape, fitting=None):
    with decoding.session():
        return reading.read(path, shape, fitting or reading.Fitting())[0]
