"""The emulator and the interpreter spread matrices over a warp as CuTe, NVIDIA's library, does.

Without this, they and the kernels could share one misunderstanding.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.precision import BF16, FP16
from tests.needs import missing
from tests.simulation.emulator import EmulatedDevice, build
from tests.simulation.ptx import PtxDevice

# Each line of output is a name, and then layout(lane, value) for each lane and each of its values.
PRINT_LAYOUTS = r"""
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
using namespace cute;

template <class Layout>
void show(const char* name, const char* part) {
    printf("%s.%s", name, part);
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < size<1>(Layout{}); i++) printf(" %d", int(Layout{}(lane, i)));
    printf("\n");
}
#define MMA(name, op) \
    show<MMA_Traits<op>::ALayout>(name, "a"), show<MMA_Traits<op>::BLayout>(name, "b"), \
    show<MMA_Traits<op>::CLayout>(name, "sums")
#define COPY(name, op) \
    show<Copy_Traits<op>::SrcLayout>(name, "from"), show<Copy_Traits<op>::DstLayout>(name, "to")

int main() {
    MMA("bf16", SM80_16x8x16_F32BF16BF16F32_TN);
    MMA("fp16", SM80_16x8x16_F32F16F16F32_TN);
    MMA("fp16_depth_8", SM75_16x8x8_F32F16F16F32_TN);
    COPY("straight", SM75_U32x4_LDSM_N);
    COPY("transposed", SM75_U16x8_LDSM_T);
}
"""

# The wheels of the CUDA runtime lack this header, which comes with nvcc.
HOST_DEFINES = """
#pragma once
#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __forceinline__ inline
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __attribute__((aligned(n)))
#define CUDARTAPI
#define CUDART_CB
"""

KERNELS = """
#define MMA(name, call)                                                                 \\
    extern "C" __global__ void name(const unsigned* a, const unsigned* b, float* out) { \\
        int t = threadIdx.x;                                                            \\
        float sums[4];                                                                  \\
        for (int i = 0; i < 4; i++) sums[i] = out[4 * t + i];                           \\
        call;                                                                           \\
        for (int i = 0; i < 4; i++) out[4 * t + i] = sums[i];                           \\
    }
#define DEEP sums, a[4 * t], a[4 * t + 1], a[4 * t + 2], a[4 * t + 3], b[2 * t], b[2 * t + 1]
MMA(bf16, mma_bf16(DEEP))
MMA(fp16, mma_fp16(DEEP))
MMA(fp16_depth_8, mma_fp16_depth_8(sums, a[2 * t], a[2 * t + 1], b[t]))

#define LOAD(name, function)                                            \\
    extern "C" __global__ void name(const uint4* rows, unsigned* out) { \\
        __shared__ uint4 shared[32];                                    \\
        int t = threadIdx.x;                                            \\
        shared[t] = rows[t];                                            \\
        unsigned pairs[4];                                              \\
        function(pairs, shared + t);                                    \\
        for (int i = 0; i < 4; i++) out[4 * t + i] = pairs[i];          \\
    }
LOAD(straight, load_matrices)
LOAD(transposed, load_matrices_transposed)
"""
NAMES = ["bf16", "fp16", "fp16_depth_8", "straight", "transposed"]


def headers(pattern, package):
    found = [path for folder in sys.path for path in Path(folder).glob(pattern)]
    if not found:
        missing(f"the headers of {package} are not installed (pip install {package})")
    return found[0]


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    """Each layout by name, as an array (lane, value) of indices."""
    if build.obstacle():
        missing(build.obstacle())
    includes = [
        headers("cutlass_library/source/include", "nvidia-cutlass"),
        headers("nvidia/*/include/cuda_runtime_api.h", "nvidia-cuda-runtime").parent,
        headers("cupy/_core/include/cupy/_cccl/libcudacxx", "cupy-cuda13x"),
    ]
    folder = tmp_path_factory.mktemp("cute")
    (folder / "crt").mkdir()
    (folder / "crt/host_defines.h").write_text(HOST_DEFINES)
    (folder / "cuda_runtime.h").write_text(
        "#include <cuda_runtime_api.h>\n#include <vector_functions.h>\n"
    )
    (folder / "main.cc").write_text(PRINT_LAYOUTS)
    build.run(
        "g++", "-std=c++17", "-I.", *(f"-I{path}" for path in includes), "main.cc", cwd=folder
    )
    lines = map(str.split, subprocess.check_output([folder / "a.out"], text=True).splitlines())
    return {name: np.array(indices, int).reshape(32, -1) for name, *indices in lines}


@pytest.fixture(params=[EmulatedDevice, PtxDevice])
def device(request):
    return request.param()


def run(device, name, *arrays):
    """The last array, after one warp has run the kernel."""
    header = source.files()["ptx.cuh"].read_text(encoding="utf-8").replace("#pragma once", "")
    memories = [device.allocate(array.nbytes) for array in arrays]
    for memory, array in zip(memories, arrays, strict=True):
        device.copy_in(memory.ptr, array)
    pointers = [np.uint64(memory.ptr) for memory in memories]
    kernel = device.compile(header + KERNELS, NAMES)[name]
    device.launch(kernel, (1, 1, 1), (32, 1, 1), pointers)
    device.copy_out(arrays[-1], memories[-1].ptr)
    return arrays[-1]


@pytest.mark.parametrize(
    ("name", "real", "depth"), [("bf16", BF16, 16), ("fp16", FP16, 16), ("fp16_depth_8", FP16, 8)]
)
def test_mma(cute, device, name, real, depth):
    def spread(matrix, part):
        return matrix.flatten("F")[cute[f"{name}.{part}"]]  # CuTe counts down the columns

    rng = np.random.default_rng(0)
    a, b, sums = (rng.integers(-99, 100, shape) for shape in [(16, depth), (8, depth), (16, 8)])
    factors = real.encode(spread(a, "a")), real.encode(spread(b, "b"))
    found = run(device, name, *factors, spread(sums, "sums").astype(np.float32))
    np.testing.assert_array_equal(found, spread(sums + a @ b.T, "sums"))


@pytest.mark.parametrize("name", ["straight", "transposed"])
def test_ldmatrix(cute, device, name):
    # These layouts count bits. Each 16-bit value is given its own number.
    rows, expected = (cute[f"{name}.{part}"][:, ::16] // 16 for part in ("from", "to"))
    found = run(device, name, rows.astype(np.uint16), np.zeros((32, 8), np.uint16))
    np.testing.assert_array_equal(found, expected)
