"""Control flow, and the instructions that move values between registers and memory."""

from typing import NamedTuple

import numpy as np

from tests.simulation.emulator import KernelFault
from tests.simulation.ptx.language import ANY_TYPE, TYPES, instruction
from tests.simulation.ptx.memory import JUNK, gather, scatter


@instruction(r"bra(?:\.uni)?")
def branch(machine, label):
    return machine.jump(label)


@instruction("ret")
def end(machine):
    return machine.end()


@instruction("trap")
def trap(machine):
    raise KernelFault("the kernel gave up")


@instruction(rf"mov\.{ANY_TYPE}")
@instruction(r"cvta\.to\.global\.(u64)")  # a global address is the same as a generic one
def move(kind, machine, result, source):
    """Either side may be a vector of parts, the lowest bits first."""
    bits = 8 * TYPES[kind].itemsize
    if isinstance(source, list):
        parts = machine.read_vector(source, f"b{bits // len(source)}")
        machine.write(result, parts.view(TYPES[kind])[:, 0])
    elif isinstance(result, list):
        whole = machine.read_vector([source], kind)
        machine.write_vector(result, whole.view(TYPES[f"b{bits // len(result)}"]))
    else:
        machine.write(result, machine.read(source, kind))


@instruction(rf"selp\.{ANY_TYPE}")
def select(kind, machine, result, a, b, condition):
    choices = machine.read(a, kind), machine.read(b, kind)
    machine.write(result, np.where(machine.read(condition, "pred"), *choices))


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


# `.nc` promises that nobody writes the value meanwhile, and so allows another cache.
@instruction(rf"ld\.(param|shared|local|global)(?:(?<=global)\.nc)?(?:\.v([24]))?\.{ANY_TYPE}")
def load(space, count, kind, machine, result, address):
    size = int(count or 1) * TYPES[kind].itemsize
    values = gather(machine.locate(space, address, size), size).view(TYPES[kind])
    machine.write_vector(_listed(result), values)


@instruction(rf"st\.(shared|local|global)(?:\.v([24]))?\.{ANY_TYPE}")
def store(space, count, kind, machine, address, source):
    size = int(count or 1) * TYPES[kind].itemsize
    scatter(machine.locate(space, address, size), machine.read_vector(_listed(source), kind))


# ---- Asynchronous copies ----
#
# One may land at any time from its start until its thread waits for its group. So that no kernel
# can rely on either end, its target turns to junk at the start, and it lands at the wait.


class Copies(NamedTuple):
    """Each field has a row for each copy."""

    threads: np.ndarray
    groups: np.ndarray
    targets: np.ndarray
    content: np.ndarray

    def only(self, mask):
        return Copies(*(field[mask] for field in self))


@instruction(r"cp\.async\.cg\.shared\.global")
def start_copy(machine, target, source, size, source_size="16"):
    """It reads `source_size` bytes, and makes up the 16 with zeros."""
    lengths = machine.read_each(source_size, "u32")
    if size != "16" or (lengths > 16).any():
        raise KernelFault("this copy moves 16 bytes")
    content = np.zeros((len(lengths), 16), np.uint8)
    content[lengths > 0] = gather(machine.locate("global", source, 16, lengths > 0), 16)
    content[np.arange(16) >= lengths[:, None]] = 0
    targets, threads = machine.locate("shared", target, 16), machine.threads[machine.active]
    scatter(targets, np.full_like(content, JUNK))
    machine.copies.append(Copies(threads, machine.groups[threads], targets, content))


@instruction(r"cp\.async\.commit_group")
def commit_copies(machine):
    machine.groups[machine.active] += 1


@instruction(r"cp\.async\.wait_group")
def wait_for_copies(machine, spared):
    """All of a thread's committed groups land, but for the latest `spared`."""
    pending = []
    for copies in machine.copies:
        is_old = copies.groups < machine.groups[copies.threads] - int(spared)
        lands = machine.present[copies.threads] & is_old
        scatter(copies.targets[lands], copies.content[lands])
        if not lands.all():
            pending.append(copies.only(~lands))
    machine.copies = pending
