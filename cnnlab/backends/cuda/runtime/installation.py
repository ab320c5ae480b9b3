"""What is installed, and the pip commands that lead from there to a CuPy that works."""

import ctypes
import re
import sys
from importlib import metadata

# ---- The driver ----
#
# What it says without CuPy, which may be missing or broken. Asking opens no card.

# The numbers of a card's attributes
_MAJOR = 75
_MINOR = 76


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def has_driver() -> bool:
    try:
        _driver()
    except OSError:
        return False
    return True


def newest_cuda() -> tuple[int, int]:
    """The newest version of CUDA that the driver runs, as nvidia-smi shows it."""
    version = ctypes.c_int()
    _driver().cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def card_capability() -> tuple[int, int] | None:
    """The first card's, such as (7, 5). None if the driver finds no card."""
    driver = _driver()
    card, major, minor = (ctypes.c_int() for _ in range(3))
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(card), 0):  # 0 means success
        return None
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, card)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, card)
    return major.value, minor.value


# ---- The advice ----
#
# Two facts shape it. All CuPy packages share one folder, so removing one empties it for the others
# while pip still lists them: they must all go, and one must come back. And where NVIDIA's libraries
# are installed for both CUDA 12 and 13, CuPy loads those of 13, whichever it was built for.

_CUPY = re.compile(r"cupy(-cuda\d+x?|-rocm-.+)?")
_OF_CUDA_13 = re.compile(
    r"nvidia-(cuda-nvrtc|cuda-runtime|cublas|cufft|curand|cusolver|cusparse|nvjitlink|nccl-cu13)"
)
_NCCL = re.compile(r"nvidia-nccl-cu\d+")

_IN_A_CLONE = "In a clone of cnnlab, run:"
GET_A_DRIVER = (
    "Install NVIDIA's driver, so that nvidia-smi lists the card. "
    "A container must be started with access to the GPU."
)


def cupy_packages() -> list[str]:
    """Those that pip believes to be installed."""
    return _installed(_CUPY)


def advice() -> str:
    """How to get a working CuPy, from any state."""
    if not has_driver():
        return f"{GET_A_DRIVER} Then `cnnlab doctor` says what to install with pip."
    major = suitable_cuda()
    if major is None:
        return (
            "Update NVIDIA's driver to version 525 or later, which CUDA 12 needs. "
            "Then `cnnlab doctor` says what to install with pip."
        )
    in_the_way = _installed(_OF_CUDA_13) if major == 12 else []
    text = _commands(_IN_A_CLONE, cupy_packages() + in_the_way, f".[cuda{major}]")
    if in_the_way:
        text += "\nIf another package needs those of CUDA 13, give cnnlab its own environment."
    return text


def suitable_cuda() -> int | None:
    """CUDA 13 needs driver 580 and a card from Turing on. None if the driver is too old for 12."""
    newest, _ = newest_cuda()
    if newest < 12:
        return None
    capability = card_capability()
    return 12 if newest == 12 or (capability and capability < (7, 5)) else 13


def nccl_advice(major: int) -> str:
    """NCCL's packages share one folder too."""
    return _commands(_IN_A_CLONE, _installed(_NCCL), f".[nccl{major}]")


def library_advice(library: str, major: int) -> str:
    """For one of NVIDIA's libraries, such as "cublas", that CuPy did not find."""
    if int(_cupys_version().split(".")[0]) < 14:
        return f"This CuPy is too old to find a library that pip installs. {advice()}"
    return _commands("Run:", [], f"cuda-toolkit[{library}]=={major}.*")


def _cupys_version() -> str:
    return next(map(metadata.version, cupy_packages()), "0")


def _commands(lead: str, remove: list[str], install: str) -> str:
    removal = [f"pip uninstall -y {' '.join(remove)}"] if remove else []
    return "\n    ".join([lead, *removal, f'pip install "{install}"'])


def _installed(pattern: re.Pattern[str]) -> list[str]:
    # An interrupted pip can leave a package's record without a name.
    names = {str(package.name).lower().replace("_", "-") for package in metadata.distributions()}
    return sorted(filter(pattern.fullmatch, names))
