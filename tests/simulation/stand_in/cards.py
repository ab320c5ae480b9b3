"""Which card a thread is on, and what a card says of itself."""

import ctypes
import os
import sys
import threading
from functools import cache, cached_property

from tests.simulation import stand_in
from tests.simulation.stand_in.calls import Code, Refusal, api, put, put_word
from tests.simulation.stand_in.profiles import PROFILES

REGISTERS = 65536  # for a block
SHARED_WITHOUT_ASKING = 48 * 1024


class Card:
    def __init__(self, slot):
        self.slot = slot  # its number on the machine, whatever CUDA_VISIBLE_DEVICES says
        self.profile = PROFILES[os.environ["STAND_IN"]]
        host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.capacity = min(self.profile.memory_gb << 30, host_memory // 2)
        self.is_open = False  # whether this process has a context on it
        self.streams = []

    @cached_property
    def emulator(self):
        from tests.simulation.emulator import EmulatedDevice
        from tests.simulation.ptx import PtxDevice

        device = PtxDevice if stand_in.runs_ptx() else EmulatedDevice
        return device(capability=divmod(self.profile.architecture, 10), memory=sys.maxsize)

    def open(self):
        if str(self.slot) in os.environ.get("STAND_IN_TAKEN", "").split(","):
            raise Refusal(Code.DEVICE_TAKEN, f"card {self.slot} is exclusive to another process")
        self.is_open = True


class _Thread(threading.local):
    number = 0  # every new thread starts out on the first card
    has_context = False


_thread = _Thread()


@cache
def visible():
    slots = [str(slot) for slot in range(int(os.environ.get("STAND_IN_CARDS", 1)))]
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(slots)).split(",")
    return [Card(int(slot)) for slot in allowed if slot in slots]


def driver_version():
    """The newest CUDA that the driver runs, as CUDA counts: 12040 for 12.4."""
    major, minor = os.environ.get("STAND_IN_DRIVER", "13.0").split(".")
    return 1000 * int(major) + 10 * int(minor)


def numbered(number):
    if not visible():
        raise Refusal(Code.NO_DEVICE)
    if not 0 <= number < len(visible()):
        raise Refusal(Code.INVALID_DEVICE, f"there is no card {number}")
    return visible()[number]


def current():
    """The thread's card. As in CUDA's runtime, using it opens it."""
    if not _thread.has_context:
        set_device(_thread.number)
    return numbered(_thread.number)


def in_context():
    """The same for a function of the driver's, which opens nothing by itself."""
    if not _thread.has_context:
        raise Refusal(Code.NO_CONTEXT, "this thread has not opened a card")
    return current()


def _cupys_runtime():
    return sys.modules["cupy_backends.cuda.api.runtime"]


def _start_runtime():
    if _cupys_runtime().runtimeGetVersion() // 1000 > driver_version() // 1000:
        raise Refusal(Code.OLD_DRIVER)
    numbered(0)


@api("cudaSetDevice")
def set_device(number: int):
    _start_runtime()
    numbered(number).open()  # since CUDA 12, choosing a card is enough to open it
    _thread.number, _thread.has_context = number, True


@api("cudaGetDevice")
def get_device(result):
    if not _thread.has_context:
        _start_runtime()
    put(result, _thread.number)


@api("cudaGetDeviceCount")
def count_devices(result):
    _start_runtime()
    put(result, len(visible()))


@api("cuCtxGetCurrent")
def get_context(result):
    put_word(result, _thread.number + 1 if _thread.has_context else 0)


@api("cuInit")
def start_driver():
    numbered(0)


@api("cuGetExportTable")
def get_private_table():
    """NVRTC asks for the driver's cache of compiled code, and does without."""
    raise Refusal(Code.NOT_SUPPORTED)


@api("cuDeviceGet")
def get_handle(result, number: int):
    numbered(number)
    put(result, number)


@api("cudaDriverGetVersion", "cuDriverGetVersion")
def get_driver_version(result):
    put(result, driver_version())


@api("cudaDeviceGetPCIBusId")
def get_bus_id(text, size: int, number: int):
    name = f"0000:{numbered(number).slot + 1:02x}:00.0\0".encode()[:size]
    ctypes.memmove(text, name, len(name))


def _facts(card):
    """Each has its name in cudaDeviceProp, its number as an attribute, and its value."""
    profile = card.profile
    return [
        ("maxThreadsPerBlock", 1, 1024),
        ("sharedMemPerBlock", 8, SHARED_WITHOUT_ASKING),
        ("warpSize", 10, 32),
        ("regsPerBlock", 12, REGISTERS),
        ("multiProcessorCount", 16, profile.multiprocessors),
        ("major", 75, profile.architecture // 10),
        ("minor", 76, profile.architecture % 10),
        ("sharedMemPerBlockOptin", 97, 1024 * profile.shared_kb),
    ]


@api("cudaDeviceGetAttribute", "cuDeviceGetAttribute")
def get_attribute(result, attribute: int, number: int):
    """Any other attribute is 0, which is how a card says that it lacks a feature."""
    values = {key: value for _, key, value in _facts(numbered(number))}
    put(result, values.get(attribute, 0))


_FIRST_NUMBER, _STRUCT_BYTES = 288, 1000  # of cudaDeviceProp. The name comes first.
_is_measuring = False


@api("cudaGetDeviceProperties", "cudaGetDeviceProperties_v2")
def get_properties(struct, number: int):
    card = numbered(number)
    ctypes.memset(struct, 0, _STRUCT_BYTES)
    if _is_measuring:
        for offset in range(_FIRST_NUMBER, _STRUCT_BYTES, 4):
            put(struct + offset, offset)
        return
    ctypes.memmove(struct, name := card.profile.name.encode(), len(name))
    for field, _, value in _facts(card):
        put(struct + _offsets()[field] % 2**32, value)  # a size_t has read two words
    put_word(struct + _offsets()["totalGlobalMem"] % 2**32, card.capacity)


@cache
def _offsets():
    """CUDA 12 and 13 lay the struct out differently. So CuPy reads one whose words hold their own
    offsets, and tells us where it finds each field."""
    global _is_measuring
    _is_measuring = True
    try:
        return _cupys_runtime().getDeviceProperties(0)
    finally:
        _is_measuring = False
