"""How a function of CUDA's is declared and called, and how it fails."""

import ctypes
import gc
import inspect
import itertools
import sys
import threading
import traceback
from enum import IntEnum

FUNCTIONS = {}
complaints = []  # every reason that was given for a refusal or a fault
_undelivered = []  # the codes of faults that the host has not yet been told of
_handles = {}
_numbers = itertools.count(0x1000)  # clear of 0, 1 and 2, which name the default streams
_lock = threading.RLock()


class Code(IntEnum):
    """CUDA's error codes. The runtime and the driver share these numbers."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    OLD_DRIVER = 35
    DEVICE_TAKEN = 46
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    NO_CONTEXT = 201
    WRONG_ARCHITECTURE = 209
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    OUT_OF_RESOURCES = 701
    NOT_SUPPORTED = 801
    NOT_IN_CAPTURE = 900
    CAPTURE_SPOILT = 901
    CAPTURE_ISOLATED = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    UNKNOWN = 999


class Refusal(Exception):
    """The call returns `code`. A `reason` is printed too, since CUDA's own texts say little."""

    def __init__(self, code, reason=""):
        super().__init__(reason)
        self.code = code


def api(*names):
    """Declares a C function. Arguments arrive as 64-bit words, or as C ints if annotated `int`."""

    def declare(function):
        narrow = [one.annotation is int for one in inspect.signature(function).parameters.values()]
        FUNCTIONS.update(dict.fromkeys(names, (function, narrow)))
        return function

    return declare


def call(name, words):
    """Runs one call from C, and returns its code."""
    with _lock:
        # Collecting a CuPy array would call cudaFree in the middle of this call.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return _call(name, words)
        except Refusal as refusal:
            if str(refusal):
                complain(f"{name}: {refusal}")
            return refusal.code
        except BaseException:  # nothing can be raised through C
            complain(f"{name}: {traceback.format_exc()}")
            return Code.UNKNOWN
        finally:
            if was_collecting:
                gc.enable()


def _call(name, words):
    if name not in FUNCTIONS:
        raise Refusal(Code.NOT_SUPPORTED, "the stand-in lacks this function")
    function, narrow = FUNCTIONS[name]
    arguments = (ctypes.c_int(words[i]).value if cut else words[i] for i, cut in enumerate(narrow))
    return function(*arguments) or 0


def complain(reason):
    complaints.append(reason)
    print(f"stand-in: {reason}", file=sys.stderr, flush=True)


def fault(reason, code=Code.ILLEGAL_ADDRESS, lasting=False):
    """Something went wrong on the card. As in CUDA, the host hears of it when it next waits."""
    if not (lasting and reason in complaints):
        complain(reason)
        _undelivered.append((code, lasting))


def deliver_faults():
    """A real card stays broken after any fault. This one mostly recovers, so that tests go on."""
    if _undelivered:
        code, _ = _undelivered[0]
        _undelivered[:] = [(code, lasting) for code, lasting in _undelivered if lasting]
        raise Refusal(code)


def put(address, value, kind=ctypes.c_int):
    """Writes a result through a pointer."""
    kind.from_address(address).value = value


def put_word(address, value):
    put(address, value, ctypes.c_uint64)


def put_handle(address, thing):
    _handles[handle := next(_numbers)] = thing
    put_word(address, handle)


def behind(handle, kind):
    if not isinstance(thing := _handles.get(handle), kind):
        raise Refusal(Code.INVALID_HANDLE, f"{handle:#x} is no {kind.__name__}, or was destroyed")
    return thing


@api("cudaEventDestroy", "cudaGraphDestroy", "cudaGraphExecDestroy", "cuModuleUnload")
def destroy(handle):
    behind(handle, object)
    del _handles[handle]


@api("cudaGetLastError", "cudaPeekAtLastError")
def last_error():
    """Each error is returned by the call that meets it, so none is left over."""


_TEXTS = {code: ctypes.create_string_buffer(f"CUDA_ERROR_{code.name}".encode()) for code in Code}


@api("cuGetErrorName", "cuGetErrorString")
def error_text(code: int, result):
    put_word(result, ctypes.addressof(_TEXTS[code]))
