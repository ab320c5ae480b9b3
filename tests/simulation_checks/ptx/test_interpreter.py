"""The interpreter on small programs, against examples worked out from the PTX ISA.

test_layouts.py holds its mma and ldmatrix against NVIDIA's CuTe.
"""

import numpy as np
import pytest

from tests.simulation.emulator import CompileError, KernelFault
from tests.simulation.ptx import machine
from tests.simulation.ptx.parser import parse

# %t is the thread's number in the launch, and %mine is the address of its result.
FRAME = """
.visible .entry kernel(.param .u64 results)
{{
.reg .pred %p;
.reg .b32 %r, %t, %s, %v<2>;
.reg .b64 %mine, %wide;
.shared .align 16 .b8 board[256];
.shared .align 16 .b8 neighbour[256];
mad.lo.s32 %t, %ctaid.x, %ntid.x, %tid.x;
ld.param.u64 %mine, [results];
mul.wide.u32 %wide, %t, 4;
add.s64 %mine, %mine, %wide;
{body};
st.global.b32 [%mine], %r;
ret;

}}
"""


def run(body, threads=1, blocks=1):
    """Each thread's %r."""
    results = np.zeros(threads * blocks, np.uint32)
    region = results.ctypes.data, results.nbytes
    program = parse(FRAME.format(body=body))["kernel"]
    machine.launch(program, (blocks, 1, 1), (threads, 1, 1), [np.uint64(region[0])], 0, [region])
    return results.tolist()


ONE = "0f3F800000"
NAN = "0f7FFFFFFF"
TINY = "0f00000001"  # 2⁻¹⁴⁹
LOAD_MATRIX = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r}"
EXAMPLES = {
    "div.s32 %r, -7, 2": -3,
    "rem.s32 %r, -7, 2": -1,
    "div.u32 %r, -2, 2": 2**31 - 1,
    "min.u32 %r, -1, 1": 1,
    "mul.hi.u32 %r, -1, -1": -2,
    "mul.hi.s32 %r, -1, 2": -1,
    "shl.b32 %r, 1, 32": 0,
    "shr.s32 %r, -8, 300": -1,
    "shr.u32 %r, -8, 28": 15,
    "shf.l.wrap.b32 %r, 0xAB000000, 0x12345678, 40": 0x345678AB,
    "shf.r.wrap.b32 %r, 0xAB000000, 0x12345678, 8": 0x78AB0000,
    "bfe.u32 %r, 0x12345678, 8, 12": 0x456,
    "bfi.b32 %r, 0xFAB, 0x12345678, 8, 8": 0x1234AB78,
    "prmt.b32 %r, 0x33221100, 0x77669944, 0xD561": 0xFF996611,
    "popc.b64 %r, 0xF000000000000101": 6,
    "cvt.s32.s8 %r, 0x180": -128,
    "mov.b64 %wide, {1, 2}; mov.b64 {%s, %r}, %wide": 2,
    "st.shared.u8 [board], 0xFE; ld.shared.s8 %r, [board]": -2,
    "ld.shared.u32 %r, [board+4]": -1,  # never written
    f"add.f32 %r, {TINY}, {TINY}": 2,
    f"add.ftz.f32 %r, {TINY}, {TINY}": 0,
    "mul.ftz.f32 %r, 0f80800000, 0f3F000000": 0x80000000,
    f"add.rz.f32 %r, {ONE}, 0f8D800000": 0x3F7FFFFF,  # 1 − 2⁻¹⁰⁰
    f"fma.rp.f32 %r, {ONE}, {ONE}, {TINY}": 0x3F800001,
    f"fma.rm.f32 %r, {ONE}, 0fBF800000, 0f80000001": 0xBF800001,
    # (1 + 2⁻¹²)² lies halfway between two floats. Only a single rounding lets 2⁻¹⁴⁹ decide.
    f"fma.rn.f32 %r, 0f3F800800, 0f3F800800, {TINY}": 0x3F801001,
    f"max.f32 %r, {NAN}, {ONE}": 0x3F800000,
    "max.f32 %r, 0f80000000, 0f00000000": 0,
    "min.f32 %r, 0f00000000, 0f80000000": 0x80000000,
    f"copysign.f32 %r, 0fC0000000, {ONE}": 0xBF800000,
    "div.approx.f32 %r, 0f7F000000, 0f7F000000": 0,
    f"setp.ne.f32 %p, {NAN}, {ONE}; selp.b32 %r, 1, 0, %p": 0,
    f"setp.ltu.f32 %p, {NAN}, {ONE}; selp.b32 %r, 1, 0, %p": 1,
    "cvt.rni.s32.f32 %r, 0f40200000": 2,  # 2.5
    "cvt.rmi.s32.f32 %r, 0fC0200000": -3,
    "cvt.rzi.s32.f32 %r, 0f7F000000": 2**31 - 1,
    "cvt.rzi.u32.f32 %r, 0fC0200000": 0,
    f"cvt.rzi.s32.f32 %r, {NAN}": 0,
    f"cvt.sat.f32.f32 %r, {NAN}": 0,
    f"cvt.rn.f16x2.f32 %r, {ONE}, 0fC0000000": 0x3C00C000,
    "cvt.rn.bf16x2.f32 %r, 0f3F808000, 0f3F818000": 0x3F803F82,  # two ties
}


@pytest.mark.parametrize("body", EXAMPLES)
def test_an_instruction(body):
    assert run(body) == [EXAMPLES[body] % 2**32]


@pytest.mark.parametrize(
    ("mode", "b", "c", "source"),
    [
        ("bfly", 5, 31, lambda t: t ^ 5),
        ("idx", 3, 0x181F, lambda t: t // 8 * 8 + 3),  # in segments of 8
        ("down", 3, 0x181F, lambda t: t + 3 if t % 8 < 5 else t),
        ("up", 3, 0x1800, lambda t: t - 3 if t % 8 >= 3 else t),
    ],
)
def test_a_shuffle(mode, b, c, source):
    assert run(f"shfl.sync.{mode}.b32 %r|%p, %t, {b}, {c}, -1", 64) == [*map(source, range(64))]


def test_threads_that_part_in_a_loop_in_many_blocks(monkeypatch):
    monkeypatch.setattr(machine, "THREADS_AT_ONCE", 128)
    body = """mov.u32 %r, 0; mov.u32 %s, %t;
        again: add.s32 %r, %r, %s; sub.s32 %s, %s, 1; setp.lt.s32 %p, %s, 1; @!%p bra again"""
    assert run(body, threads=40, blocks=5) == [t * (t + 1) // 2 for t in range(200)]


@pytest.mark.parametrize("wait", ["bar.sync 0", "bar.warp.sync -1"])
def test_a_barrier_waits_for_threads_that_are_further_down(wait):
    body = f"""setp.eq.s32 %p, %tid.x, 7; @%p bra detour;
        back: {wait}; ld.shared.u32 %r, [board]; bra done;
        detour: st.shared.u32 [board], %t; bra back;
        done: mov.u32 %s, 0"""
    assert run(body, threads=32, blocks=2) == [7] * 32 + [39] * 32


def test_a_copy_lands_only_when_its_group_is_waited_for():
    start = """st.global.v4.u32 [%mine], {5, 6, 7, 8}; st.shared.u32 [board+16], 9;
        cp.async.cg.shared.global [board], [%mine], 16, 4; cp.async.commit_group;
        cp.async.cg.shared.global [board+16], [%mine], 16; cp.async.commit_group"""

    def word(spared, offset):
        body = f"{start}; cp.async.wait_group {spared}; ld.shared.u32 %r, [board+{offset}]"
        return run(f"setp.ne.s32 %p, %t, 0; @%p ret; {body}", threads=4)[0]

    assert [word(1, 0), word(1, 4), word(1, 16), word(0, 20)] == [5, 0, 2**32 - 1, 6]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("ld.global.u32 %r, [%mine+4]", "out of bounds, at 0x.* in global"),
        ("st.global.u32 [%mine+-4], 0", "out of bounds"),
        ("ld.shared.u32 %r, [board+256]", "out of bounds, at 0x.* in shared"),
        ("ld.param.u32 %r, [results+8]", "out of bounds"),
        ("ld.global.v2.u32 {%v0, %v1}, [%mine]", "misaligned"),
        (f"{LOAD_MATRIX}, [board+8]", "misaligned"),
        ("setp.eq.s32 %p, %t, 0; @%p bra other; bar.sync 0; other: bar.sync 0", "never come"),
        (f"setp.eq.s32 %p, %t, 0; @%p ret; {LOAD_MATRIX}, [board]", "never come"),
        ("shfl.sync.bfly.b32 %r, %t, 1, 31, 0xFFFF", "not among the members"),
        ("mov.u32 %r, %clock", "does not know the register %clock"),
        ("trap", "gave up"),
    ],
)
def test_a_fault(body, reason):
    with pytest.raises(KernelFault, match=reason):
        run(body, threads=32)


@pytest.mark.parametrize(
    "statement",
    [
        "atom.global.add.u32 %r, [%mine], 1",
        "add.sat.s32 %r, 1, 2",
        "max.NaN.f32 %r, %s, %s",
        "cvt.rn.relu.f16x2.f32 %r, %s, %s",
        "ld.shared.nc.u32 %r, [board]",
        "mma.sync.aligned.m16n8k8.col.col.f32.f16.f16.f32 {%r}, {%r}, {%r}, {%r}",
        ".const .b8 table[4]",
    ],
)
def test_what_it_does_not_know_is_refused_even_if_never_reached(statement):
    with pytest.raises(CompileError, match="does not know"):
        run(f"ret; {statement}")
