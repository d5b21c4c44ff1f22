"""The kernel loader, and the emulator against what a GPU does."""

import ctypes
import importlib
import logging
import os
import pkgutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from splatmerge import kernels
from splatmerge.kernels.loader import Module, compile_all, compiler, module, runs_kernels
from splatmerge.kernels.loader.source import read_source
from splatmerge.utils.errors import UserError
from tests.emulator import EmulatorError, emulated

OLDEST_ARCHITECTURE = 75

HEADER = """#pragma once
struct Affine { float scale; int shift; long long big; };
"""
KERNELS = """
#include "affine.cuh"
#include "affine.cuh"
// extern "C" __global__ void commented_out(int n)
extern "C" __global__ void __launch_bounds__((BLOCK), 1) arguments(
    const float4* __restrict__ in,  // a comment, with a comma
    bool flag, const Affine affine, unsigned int u, long long big, float f, const int* missing, double* out) {
    out[0] = in[0].w * affine.scale + affine.shift;
    out[1] = flag, out[2] = u, out[3] = big + affine.big, out[4] = f, out[5] = missing == nullptr;
    out[6] = 1 -OFFSET, out[7] = sizeof(OFFSET);
}
extern "C" __global__ void collectives(int* out) {
    __shared__ int mirror[BLOCK];
    const int t = threadIdx.y * blockDim.x + threadIdx.x;
    out += (blockIdx.y * BLOCK + t) * 12;
    mirror[t] = t;
    out[0] = __syncthreads_count(t % 3 == 0);
    out[1] = mirror[BLOCK - 1 - t];
    out[2] = __syncthreads_or(t == 5) + 2 * __syncthreads_and(t != 5);
    out[3] = __shfl_sync(~0u, t, 3, 8);
    out[4] = __shfl_xor_sync(~0u, float(t), 5);
    out[5] = __shfl_up_sync(~0u, t, 2);
    out[6] = __shfl_down_sync(~0u, (long long)t, 3, 16);
    out[7] = __match_any_sync(~0u, t / 4);
    if (t % 32 >= 8) return;
    out[8] = __ballot_sync(~0u, t & 1);
    out[9] = __all_sync(~0u, t % 32 < 8);
    out[10] = __any_sync(~0u, t == 33);
    if (t & 1) out[11] = __shfl_xor_sync(0xaa, t, 2);
}
extern "C" __global__ void fault(float* out, int kind) {
    __shared__ float values[32];
    if (kind == 0 && threadIdx.x < 5) __syncwarp();
    if (kind == 1 && threadIdx.x < 32) __syncthreads();
    if (kind == 2) *reinterpret_cast<float4*>(out + 1) = make_float4(0, 0, 0, 0);
    if (kind == 3) values[threadIdx.x] = 1;
    __syncthreads();
    out[0] = values[kind];
}
"""


class Affine(ctypes.Structure):
    _fields_ = [("scale", ctypes.c_float), ("shift", ctypes.c_int), ("big", ctypes.c_longlong)]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "affine.cuh").write_text(HEADER)
    (folder / "sample.cu").write_text(KERNELS)
    sample = Module(folder / "sample.cu", defines={"BLOCK": 64, "OFFSET": -0.25})
    yield sample
    module.registry.remove(sample)


@pytest.fixture
def architectures():
    try:
        return [known for known in compiler.supported_architectures() if known >= OLDEST_ARCHITECTURE]
    except UserError:
        pytest.skip("needs NVRTC and cuda-bindings")


def good_arguments(device):
    values = torch.arange(4.0, device=device)
    out = torch.zeros(8, dtype=torch.float64, device=device)
    return [values, True, Affine(2.0, -1, 7), 2**32 - 1, -(2**40), 1.5, None, out]


EXPECTED = [5, 1, 2**32 - 1, 7 - 2**40, 1.5, 1, 1.25, 4]


def test_every_kind_of_argument_arrives(sample, kernel_device):
    arguments = good_arguments(kernel_device)
    sample.launch("arguments", (3, 0), 1, *arguments)
    assert not arguments[-1].any()
    sample.launch("arguments", 1, 1, *arguments)
    assert arguments[-1].tolist() == EXPECTED
    assert list(sample.source.kernels) == ["arguments", "collectives", "fault"]


def test_launch_from_a_new_thread(sample, kernel_device):
    arguments = good_arguments(kernel_device)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sample.launch, "arguments", 1, 1, *arguments).result()
    assert arguments[-1].tolist() == EXPECTED


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_launch_replays_in_a_graph(sample):
    compile_all(torch.device("cuda"))
    arguments = good_arguments("cuda")
    sample.launch("arguments", 1, 1, *arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sample.launch("arguments", 1, 1, *arguments)
    arguments[-1].zero_()
    graph.replay()
    assert arguments[-1].tolist() == EXPECTED


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda values: values.double(), "'in' takes torch.float32"),
        (0, lambda values: values[::2], "'in' is not contiguous"),
        (0, lambda values: values[1:], "'in' is not aligned"),
        (0, lambda values: 0, "'in' takes a tensor"),
        (2, lambda affine: bytes(12), "'affine' takes 16 bytes"),
        (2, lambda affine: 16, "'affine' takes bytes"),
        (3, lambda u: 2**32, "'u' .* cannot hold"),
        (4, lambda big: 0.5, "'big' .* cannot hold"),
    ],
)
def test_wrong_arguments_are_named(sample, kernel_device, index, spoil, message):
    arguments = good_arguments(kernel_device)
    arguments[index] = spoil(arguments[index])
    with pytest.raises(TypeError, match=message):
        sample.launch("arguments", 1, 1, *arguments)


def test_cpu_tensors_run_kernels_only_under_the_emulator(sample):
    arguments = good_arguments("cpu")
    with emulated():
        assert runs_kernels(arguments[0])
        sample.launch("arguments", 1, 1, *arguments)
        with pytest.raises(TypeError, match="takes 8 arguments"):
            sample.launch("arguments", 1, 1, *arguments[1:])
    assert not runs_kernels(arguments[0])
    with pytest.raises(TypeError, match="takes CUDA tensors"):
        sample.launch("arguments", 1, 1, *arguments)


def test_collectives(sample, kernel_device):
    out = torch.zeros(2, 64, 12, dtype=torch.int32, device=kernel_device)
    sample.launch("collectives", (1, 2), (16, 4), out)
    for t in range(64):
        lane = t % 32
        shuffles = [t // 8 * 8 + 3, t ^ 5, t - 2 * (lane >= 2), t + 3 * (t % 16 < 13)]
        match = ctypes.c_int(15 << (lane // 4 * 4)).value
        after_exits = [0xAA, 1, t >= 32, (t ^ 2) * (t & 1)] if lane < 8 else [0] * 4
        assert out[:, t].tolist() == [[22, 63 - t, 1, *shuffles, match, *after_exits]] * 2


@pytest.mark.parametrize(
    ("kind", "message"),
    list(
        enumerate(["deadlock", "diverge at __syncthreads", "misaligned access at sample.cu", "out of bounds"])
    ),
)
def test_emulator_reports_faults(sample, kind, message):
    with emulated(), pytest.raises(EmulatorError, match=message):
        sample.launch("fault", 1, 64, torch.zeros(8), kind)


def test_emulator_poisons_shared_memory(sample):
    out = torch.zeros(8)
    with emulated():
        sample.launch("fault", 1, 32, out, 3)
        assert out[0] == 1
        sample.launch("fault", 1, 32, out, 4)
    assert out[0].isnan()


def test_cache_is_reused_and_survives_damage(sample, architectures, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "_announced", threading.Lock())
    compiled, compile_source = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda *job: compiled.append(job) or compile_source(*job))
    caplog.set_level(logging.INFO, "splatmerge")

    def build(source=sample.source):
        return compiler.cached_binary(source, "sm_75", True)

    binary = build()
    assert binary.startswith(b"\x7fELF")
    assert (build(), len(compiled)) == (binary, 1)
    (stored,) = compiler.cache_folder().iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert (build(), len(compiled)) == (binary, 2)
    assert build(read_source(sample.path, {**sample.defines, "OFFSET": 3.0})) != binary
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))  # a file, so nothing can be written under it
    assert build() == binary
    assert caplog.text.count("Compiling CUDA kernels") == 1


def test_targets(sample, architectures):
    newest = architectures[-1]
    assert compiler.target_for(newest) == f"sm_{newest}"
    assert compiler.target_for(newest + 100) == f"compute_{newest}"
    ptx = compiler.compile_source(sample.source, f"compute_{newest}", True)
    assert b".entry arguments" in ptx
    assert ptx.endswith(b"\0")
    with pytest.raises(UserError, match="older"):
        compiler.target_for(20)


def test_compile_error_gives_the_line(architectures, tmp_path):
    (tmp_path / "affine.cuh").write_text(HEADER)
    (tmp_path / "bad.cu").write_text('#include "affine.cuh"\n\nnonsense;\n')
    with pytest.raises(compiler.CompileError, match=r"bad\.cu\(3\)"):
        compiler.compile_source(read_source(tmp_path / "bad.cu", {"A": 1}), "sm_75", True)


def test_missing_bindings_are_a_user_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    compiler._nvrtc.cache_clear()
    with pytest.raises(UserError, match="cuda-bindings"):
        compiler.supported_architectures()


def project_modules():
    for found in pkgutil.walk_packages(kernels.__path__, "splatmerge.kernels."):
        importlib.import_module(found.name)
    root = Path(kernels.__file__).resolve().parent
    return root, [each for each in module.registry if each.path.resolve().is_relative_to(root)]


def test_every_cuda_file_has_a_module():
    root, modules = project_modules()
    assert {each.path.resolve() for each in modules} == set(root.rglob("*.cu"))
    for each in modules:
        assert each.source.kernels, each.path


def test_every_kernel_compiles_for_every_architecture(architectures):
    """For the first of each generation, whose code its revisions run, and any that the source tells apart.

    SPLATMERGE_EVERY_REVISION=1 takes the rest too. The user's cache spares files that have not changed.
    """
    firsts = {known // 10: known for known in reversed(architectures)}.values()
    modules = project_modules()[1]
    for_viewers = ("blend.cu", "project.cu", "rows.cu")
    variants = [one.variant(VIEWER=True) for one in modules if one.path.name in for_viewers]
    variants += [one.variant(REGULARISED=True) for one in modules if one.path.name == "rows.cu"]
    jobs = [
        (each, f"sm_{known}")
        for each in (*modules, *variants)
        for known in architectures
        if known in firsts or f" {known}0" in each.source.text or os.environ.get("SPLATMERGE_EVERY_REVISION")
    ]
    with ThreadPoolExecutor() as pool:
        binaries = pool.map(lambda job: compiler.cached_binary(job[0].source, job[1], job[0].fast_math), jobs)
        for (each, target), binary in zip(jobs, binaries, strict=True):
            for kernel in each.source.kernels:
                assert f".text.{kernel}\0".encode() in binary, (kernel, target)
