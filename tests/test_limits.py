"""Small files that claim a great deal are refused by name, in a process with little memory.

Run as a program, this module is that process: it opens each file and prints what came of it.
"""

import gzip
import io
import json
import pickle
import re
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import cnnlab
from cnnlab.config import load_config
from cnnlab.data.sources import mnist, npz
from cnnlab.formats import hub, model_file, pytorch, run_folder
from cnnlab.support import machine
from tests.data.loading import load_npz, loaded, read_image
from tests.formats.test_model_file import FORMATS, parts_of, sealed

MEMORY = 60_000_000  # what the process may take, beyond its code
TOO_MUCH = 80  # MB
MEGABYTE = bytes(1_000_000)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


# ---- The files. Each function returns one's bytes. ----


def model(layers=None, text=None):
    """A good model's tensors and a right checksum, under another description."""
    metadata, tensors = parts_of(FORMATS / "1/best.safetensors")
    description = json.loads(metadata["description"])
    description["model"]["layers"] = layers
    return sealed(metadata | {"description": text or json.dumps(description)}, tensors)


def without_weights(shape, layers):
    metadata, _ = parts_of(FORMATS / "1/best.safetensors")
    description = json.loads(metadata["description"]) | {
        "model": {"input": shape, "layers": layers}
    }
    return sealed(metadata | {"description": json.dumps(description)}, {})


def nested(depth):
    return ["relu"] if depth == 0 else [{"residual": {"layers": nested(depth - 1)}}]


def safetensors_header(shape, length=None):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    return struct.pack("<Q", length or len(header)) + header


def npy_header(shape, dtype="u1"):
    header = io.BytesIO()
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def npz_file(start, megabytes=0, method=zipfile.ZIP_DEFLATED, others=0):
    """x_train is `start` and then zeros."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method, compresslevel=1) as archive:
        with archive.open("x_train.npy", "w") as member:
            member.writelines([start, *[MEGABYTE] * megabytes])
        for name in [*npz.KEYS[1:], *range(others)]:
            archive.writestr(f"{name}.npy", npy_header((0,)), zipfile.ZIP_STORED)
    return content.getvalue()


def gzipped(start, megabytes=0):
    """gzip streams may be joined, so a megabyte of zeros is compressed only once."""
    return gzip.compress(start, 1) + gzip.compress(MEGABYTE) * megabytes


def tar_header(name, size=0, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def tar_of_zeros(name, megabytes, kind=tarfile.REGTYPE):
    return gzipped(tar_header(name, megabytes * len(MEGABYTE), kind), megabytes + 1)


def tar_of(name, content):
    return gzipped(tar_header(name, len(content)) + content, 1)


def pickled(entries):
    return pickle.dumps(entries, protocol=4)


def repeated_list(depth):
    return 0 if depth == 0 else [repeated_list(depth - 1)] * 100


def png_header(side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    size = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + size) + chunk(b"IDAT")


def aliases(value, levels):
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(levels)]
    return "\n".join([f"a0: &a0 {value}", *lines, f"backend: *a{levels}"]).encode()


def layers_in_yaml(layers):
    return f"model: {{input: [6, 6, 3], layers: [{layers}]}}".encode()


HUGE = {"conv": {"filters": 100_000, "kernel": 100}}
LARGE = {"conv": {"filters": 2_500, "kernel": 100}}  # 300 MB, which most machines would grant
FAR_PUT = pickle.NONE + pickle.LONG_BINPUT + struct.pack("<I", 2**28) + pickle.STOP
ROW = np.zeros((1, 3072), np.uint8)

# By the file's name, whose suffix picks the reader: how to make it, and what its refusal says.
CASES = {
    "huge.model": (lambda: model([HUGE]), r"\(4, 3, 2, 3\), not \(100000, 100, 100, 3\)"),
    "large.model": (lambda: model([LARGE]), r"\(4, 3, 2, 3\), not \(2500, 100, 100, 3\)"),
    "maps.model": (lambda: without_weights([10**5, 10**5, 3], ["global_avgpool"]), "needs about"),
    "padding.model": (lambda: model([{"maxpool": {"size": 10**9, "padding": "same"}}]), "4,096"),
    "deep.model": (lambda: model(nested(40)), "deeper than 100 levels"),
    "deeper.model": (lambda: model(text="[" * 100_000), "deeper than 100 levels"),
    "long.model": (lambda: model(["relu"] * 100_000), "more than 100,000 values"),
    "header.model": (lambda: safetensors_header([0], 60_000_000), "more than 50,000,000 bytes"),
    "shape.model": (lambda: safetensors_header([2**40]), "cut short"),
    "sparse.model": (bytes, "80,000,000 bytes, and there are 60,000,000 bytes of memory"),
    "header.torch": (lambda: safetensors_header([0], 2**60), "more than 50,000,000 bytes"),
    "shape.torch": (lambda: safetensors_header([2**40]), "cut short"),
    "axes.torch": (lambda: safetensors_header([0] * 100), "a shape that no array can have"),
    "sparse.torch": (bytes, "80,000,000 bytes, and there are 60,000,000 bytes of memory"),
    "shape.npz": (lambda: npz_file(npy_header((10**9,))), "announces 1,000,000,000 bytes"),
    "nothings.npz": (lambda: npz_file(npy_header((10**9,), "U0")), "announces 1,000,000,000"),
    "header.npz": (lambda: npz_file(b"\x93NUMPY\2\0\xff\xff\xff\x7f", 40), "expected .* got 9988"),
    "zeros.npz": (
        lambda: npz_file(npy_header((TOO_MUCH * 10**6,)), TOO_MUCH),
        "unpacks to 80,000,512 bytes, and there are 60,000,000 bytes of memory",
    ),
    "bzip2.npz": (lambda: npz_file(b"", 1, zipfile.ZIP_BZIP2), "NumPy does not write"),
    "members.npz": (lambda: npz_file(b"", others=10_000), "too many members.* 500,000 bytes"),
    "zeros.cifar10": (lambda: tar_of_zeros("readme.html", 300), "more than 250,000,000 bytes"),
    "batch.cifar10": (lambda: tar_of_zeros("test_batch", TOO_MUCH), "more than 35,730,000 bytes"),
    "members.cifar10": (lambda: gzipped(tar_header("a") * 2000), "too many members.* 500,000"),
    "name.cifar10": (lambda: tar_of_zeros("a", TOO_MUCH, tarfile.GNUTYPE_LONGNAME), "500,000"),
    "pax.cifar10": (lambda: tar_of_zeros("a", TOO_MUCH, tarfile.XHDTYPE), "500,000 bytes"),
    "chain.cifar10": (lambda: gzipped(tar_header("a", 0, tarfile.XHDTYPE) * 900), "corrupt"),
    "put.cifar10": (lambda: tar_of("test_batch", FAR_PUT), "more than 1,000,000 steps"),
    "steps.cifar10": (
        lambda: tar_of("test_batch", pickle.EMPTY_LIST * 2_000_000),
        "more than 1,000,000 steps",
    ),
    "labels.cifar10": (
        lambda: tar_of("test_batch", pickled({b"data": ROW, b"labels": repeated_list(4)})),
        "not 'list'",
    ),
    "names.cifar100": (
        lambda: tar_of("meta", pickled({b"fine_label_names": [MEGABYTE] * 1000})),
        "more than 5,000,000 bytes",
    ),
    "zeros.idx": (lambda: gzipped(struct.pack(">II", 0x801, 60_000), 300), "more than 60,008"),
    "pixels.png": (lambda: png_header(9_000), "more than 80,000,000 pixels"),
    "stamp.yaml": (
        lambda: layers_in_yaml("conv_transpose: {filters: 1, stride: 9000, padding: 5000}"),
        "more than 4,096",
    ),
    "growth.yaml": (lambda: layers_in_yaml("upsample: 2000000000, " * 50), "more than 2⁶⁰ values"),
    "deep.json": (lambda: b"[" * 200 + b"]" * 200, "deeper than 100 levels"),
    "deeper.json": (lambda: b"[" * 100_000, "deeper than 100 levels"),
    "sparse.json": (bytes, "more than 10,000,000 bytes"),
    "large.yaml": (lambda: b"#" * 300_000, "256 KiB"),
    "deep.yaml": (lambda: b"a: " + b"[" * 60 + b"]" * 60, "deeper than 50 levels"),
    "values.yaml": (lambda: aliases("x", 9), "more than 100,000 values"),
    "text.yaml": (lambda: aliases("x" * 100_000, 4), "more than 2,000,000 characters"),
}


# ---- Opening them ----


def read_pytorch(path):
    with model_file.reading(path):  # `import` adds the name likewise
        pytorch.read_tensors(path)


def read_idx(path):
    with mnist.Mnist().checking(path):
        mnist.read_idx(path, (60_000,))


READERS = {
    ".model": lambda path: cnnlab.load(path, "numpy"),
    ".torch": read_pytorch,
    ".npz": load_npz,
    ".cifar10": lambda path: loaded("cifar10", path),
    ".cifar100": lambda path: loaded("cifar100", path),
    ".idx": read_idx,
    ".png": lambda path: read_image(path, (8, 8, 3)),
    ".json": hub.card,
    ".yaml": load_config,
}


def outcome(path):
    try:
        READERS[path.suffix](path)
    except cnnlab.Error as error:
        return str(error)
    except Exception as error:
        return f"a bare {type(error).__name__}"
    return "accepted"


def open_all(folder):
    import resource

    import PIL.PngImagePlugin  # noqa: F401 (its code is not to count against the cap)

    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + MEMORY, taken + MEMORY))
    machine.memory_limit = lambda: MEMORY
    return {name: outcome(folder / name) for name in CASES}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (make, _) in CASES.items():
        with (folder / name).open("wb") as file:
            file.write(make())
            if name.startswith("sparse"):  # a hole, which takes no room on the disk
                file.truncate(TOO_MUCH * len(MEGABYTE))
    program = [sys.executable, "-m", "tests.test_limits", folder]
    return json.loads(subprocess.check_output(program, cwd=Path(__file__).parent.parent))


@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit_is_refused_by_name(outcomes, name):
    assert re.search(f"{name}.*{CASES[name][1]}", outcomes[name])


def test_a_result_that_nests_without_end():
    Path("result.json").write_text("[" * 100_000)
    with pytest.raises(cnnlab.Error, match=r"result\.json.*deeper than 100 levels"):
        run_folder.read_result(Path())


def test_a_repeat_of_nothing_takes_no_time():
    layers = [{"repeat": {"times": 2**31 - 1, "layers": []}}, "relu"]
    assert cnnlab.Model(layers, (2,), "mse").predict([[-1.0, 3.0]]).tolist() == [[0, 3]]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ({"conv": {"filters": 1, "kernel": 200}}, (4, 300, 3)),  # a row of patches takes 144 MB
        ({"avgpool": {"size": 1000, "stride": 1, "padding": "same"}}, (1, 5000, 1)),
    ],
)
def test_a_window_whose_scratch_cannot_fit_is_refused(monkeypatch, layer, shape):
    monkeypatch.setattr(machine, "memory_limit", lambda: MEMORY)
    with pytest.raises(cnnlab.Error, match=r"needs about .* there is 0\.1 GiB"):
        cnnlab.Model([layer], shape, "mse", "numpy")


def test_memory_follows_ulimit(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda kind: (MEMORY, -1))
    assert machine.memory_limit() == MEMORY


if __name__ == "__main__":
    print(json.dumps(open_all(Path(sys.argv[1]))))
