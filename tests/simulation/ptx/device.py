"""A Device whose kernels are NVRTC's PTX. Its memory and its graphs are the emulator's."""

from functools import cache
from typing import NamedTuple

from cnnlab.backends.cuda.runtime.source import OPTIONS
from tests.needs import missing
from tests.simulation.emulator import CompileError, EmulatedDevice, KernelFault
from tests.simulation.emulator.device import Entry
from tests.simulation.ptx import machine
from tests.simulation.ptx.parser import Program, parse

CUPY_ADDS = ("-ftz=true", "--device-as-default-execution-space")


class Kernel(NamedTuple):
    name: str
    entry: Entry  # what a launch is checked against
    program: Program


class PtxDevice(EmulatedDevice):
    """`assembly` collects the statements of inline assembly that have run, as the PTX has them."""

    name = "PTX interpreter"

    def __init__(self, **options):
        super().__init__(**options)
        self.assembly = set()

    def compile(self, source, names, options=OPTIONS):
        self.refuse_in_capture("compiling")
        major, minor = self.capability
        each_once = dict.fromkeys([*options, *CUPY_ADDS, f"-arch=compute_{major}{minor}"])
        programs = _programs(source, tuple(each_once))
        return {name: Kernel(name, _entry(programs[name]), programs[name]) for name in names}

    def run(self, kernel, grid, block, arguments, shared=0, rivals=()):
        """It does not look for races, so it has no use for `rivals`."""
        self.launches.append(kernel.name)
        self.clock += self.pace(kernel, grid)
        allocations = [(memory.ptr, memory.size) for memory in self._allocations]
        try:
            ran = machine.launch(kernel.program, grid, block, arguments, shared, allocations)
        except KernelFault as fault:
            raise KernelFault(f"{kernel.name}: {fault}") from None
        self.assembly |= ran

    def touch(self, address, size, writing, rivals):
        """Nor does it hold a copy against them."""


@cache
def _programs(source, options):
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError):
        missing('NVRTC is not installed (pip install ".[cuda13]")')
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
        return parse(nvrtc.getPTX(program).decode())
    except nvrtc.NVRTCError:
        raise CompileError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)


def _entry(program):
    """To PTX a pointer is an integer, and a struct is an array of bytes."""
    parameters = program.parameters.values()
    kinds = [{"b8": b"s", "f32": b"f", "f64": b"f"}.get(one.kind, b"i") for one in parameters]
    sizes = tuple(len(one.content) for one in parameters)
    return Entry(None, program.max_threads, len(sizes), sizes, b"".join(kinds))
