"""The instructions that the threads of a block, or the 32 lanes of a warp, carry out together."""

import numpy as np

from tests.simulation.emulator import KernelFault
from tests.simulation.ptx.floats import rounded
from tests.simulation.ptx.language import WARP, instruction
from tests.simulation.ptx.memory import gather

# What each of the 65,536 patterns of bits stands for.
_VALUES = {
    "f16": np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32),
    "bf16": (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32),
}

# ---- Who may go on ----


def _whole_block(machine, *_):
    """Threads that have ended are not waited for."""
    is_elsewhere = (machine.alive & ~machine.present).reshape(-1, machine.block_size)
    return np.repeat(~is_elsewhere.any(axis=1), machine.block_size)


def _whole_warp(machine, *_):
    return np.repeat(machine.present.reshape(-1, WARP).all(axis=1), WARP)


def _named_lanes(machine, *operands):
    """The last operand has a bit for each lane to wait for, unless that lane has ended."""
    elsewhere = np.packbits(machine.alive & ~machine.present, bitorder="little").view(np.uint32)
    missing = np.repeat(elsewhere, WARP)
    missing[machine.active] &= machine.read(operands[-1], "u32")
    return missing == 0


@instruction(r"bar\.sync", ready=_whole_block)
@instruction(r"bar\.warp\.sync", ready=_named_lanes)
def barrier(machine, _):
    """The waiting is all that it does."""


# ---- Shuffles ----


@instruction(r"shfl\.sync\.(up|down|bfly|idx)\.b32", ready=_named_lanes)
def shuffle(mode, machine, results, value, b, c, members):
    """Each lane takes another's value, or its own if that lane lies outside its segment.

    c's low byte is the limit within a segment, and its next byte marks the bits that number them.
    """
    threads = machine.threads[machine.active]
    lane, members = threads % WARP, machine.read(members, "u32")
    if not (members >> lane & 1).all():
        raise KernelFault("a lane shuffles that is not among the members")
    b, c = machine.read(b, "s32") % WARP, machine.read(c, "s32")
    segment = (c >> 8) % WARP
    limit = lane & segment | c % WARP & ~segment
    indexed = lane & segment | b & ~segment
    source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": indexed}[mode]
    is_inside = source >= limit if mode == "up" else source <= limit
    source = np.where(is_inside, source, lane)

    junk = 0xFFFFFFFF  # what a lane gives that takes no part
    offered = np.full(len(machine.threads), junk, np.uint32)
    offered[machine.active] = machine.read(value, "b32")
    result, _, predicate = results.partition("|")
    machine.write(result, np.where(members >> source & 1, offered[threads - lane + source], junk))
    if predicate:
        machine.write(predicate, is_inside)


# ---- Tensor cores ----
#
# Their operands are made of 8×8 matrices. Lane l holds row l // 4, columns 2·(l % 4) and the next.
# So a warp's pairs, lane after lane, are simply the matrix row after row.


@instruction(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16", ready=_whole_warp)
def load_matrices(count, transposed, machine, results, address):
    """Lanes 8i to 8i + 7 point at the rows of matrix i, which goes to register i."""
    points = machine.threads[machine.active] % WARP < 8 * int(count)
    rows = gather(machine.locate("shared", address, 16, points), 16).view(np.uint16)
    matrices = rows.reshape(-1, int(count), 8, 8)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    pairs = np.ascontiguousarray(matrices.swapaxes(0, 1)).view(np.uint32)
    machine.write_vector(results, pairs.reshape(int(count), -1).T)


def _matrices(machine, registers, kind):
    """The 8×8 matrix in each register, as (warps, 8, 8) in float64."""
    halves = np.stack([machine.read_each(one, "b32") for one in registers]).view(np.uint16)
    return _VALUES[kind].take(halves).astype(float).reshape(len(registers), -1, 8, 8)


@instruction(r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(f16|bf16)\.\2\.f32", _whole_warp)
def multiply(depth, kind, machine, d, a, b, c):
    """D (16×8) = A (16×depth) · B (8×depth)ᵀ + C.

    A's registers hold its upper and its lower rows for each 8 of the depth, and B's one matrix for
    each. Of C and D, two registers hold a lane's pair in the upper rows, and two in the lower.
    The ISA leaves the rounding open. Cards cut toward zero, and so does this.
    """
    a, b = _matrices(machine, a, kind), _matrices(machine, b, kind)
    sums = np.stack([machine.read_each(one, "f32") for one in c], dtype=float)
    for i in range(int(depth) // 8):
        sums[:2] += (a[2 * i] @ b[i].swapaxes(1, 2)).reshape(-1, 2).T
        sums[2:] += (a[2 * i + 1] @ b[i].swapaxes(1, 2)).reshape(-1, 2).T
    machine.write_vector(d, rounded(sums, "f32", "rz").T)
