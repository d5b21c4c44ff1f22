"""Compiling CUDA source with NVRTC, and caching the result on disk. Needs no GPU."""

import functools
import hashlib
import threading
from pathlib import Path
from typing import Any

import torch

from splatmerge.kernels.loader.source import Source
from splatmerge.utils.atomic import atomic_write
from splatmerge.utils.cache import cache_root
from splatmerge.utils.errors import UserError
from splatmerge.utils.log import log

_DIGEST_BYTES = hashlib.sha256().digest_size
_announced = threading.Lock()  # never released, so that only the first compilation is announced


class CompileError(RuntimeError):
    """NVRTC refused a kernel. The message holds its log."""


@functools.cache
def _nvrtc() -> Any:
    """The NVRTC bindings. They use a library that is loaded already, as torch's own is on Windows."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the shared library is loaded by the first call
    except (ImportError, OSError, RuntimeError) as error:
        major = (torch.version.cuda or "13").partition(".")[0]
        raise UserError(
            f"The CUDA kernels need NVRTC and cuda-bindings, which could not be loaded ({error}). "
            f'This installs both: pip install "cuda-bindings[all]=={major}.*"'
        ) from error
    return nvrtc


def _call(function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_nvrtc(), function)(*arguments)
    if int(status):
        raise CompileError(f"{function} failed: {status!r}.")
    return results


def supported_architectures() -> list[int]:
    """Compute capabilities that this NVRTC compiles for, ascending: 90 is sm_90."""
    return sorted(_call("nvrtcGetSupportedArchs")[0])


def target_for(capability: int) -> str:
    """Machine code where NVRTC knows the card; otherwise PTX, which the driver compiles further."""
    known = supported_architectures()
    if capability in known:
        return f"sm_{capability}"
    if capability < known[0]:
        raise UserError(
            f"This GPU (sm_{capability}) is older than the installed NVRTC supports (sm_{known[0]}). "
            "--device cpu needs no GPU."
        )
    return f"compute_{max(architecture for architecture in known if architecture < capability)}"


def compile_source(source: Source, target: str, fast_math: bool) -> bytes:
    """Compile, without the cache, to a cubin (target `sm_90`) or to PTX (`compute_90`)."""
    options = _options(target, fast_math)
    (program,) = _call("nvrtcCreateProgram", source.text.encode(), source.name.encode(), 0, [], [])
    try:
        (status,) = _nvrtc().nvrtcCompileProgram(program, len(options), options)
        if int(status):
            report = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"{source.name} does not compile for {target} ({status!r}):\n{report}")
        return _output(program, "CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        _call("nvrtcDestroyProgram", program)


def cached_binary(source: Source, target: str, fast_math: bool) -> bytes:
    """`compile_source` through the disk cache. A damaged or unwritable cache only costs time."""
    key = repr((source.text, _options(target, fast_math), _call("nvrtcVersion")))
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    path = cache_folder() / f"{Path(source.name).stem}-{target}-{digest}.bin"
    if (binary := _read_cache(path)) is not None:
        return binary
    if _announced.acquire(blocking=False):
        log.info("Compiling CUDA kernels for first use on this GPU; later runs reuse them.")
    binary = compile_source(source, target, fast_math)
    try:
        with atomic_write(path) as file:
            file.write(hashlib.sha256(binary).digest() + binary)
    except UserError as error:
        log.debug("The compiled kernel is not cached. %s", error)
    return binary


def cache_folder() -> Path:
    return cache_root() / "kernels"


def _options(target: str, fast_math: bool) -> list[bytes]:
    options = [f"--gpu-architecture={target}".encode(), b"--std=c++17"]
    return [*options, b"--use_fast_math"] if fast_math else options


def _output(program: Any, kind: str) -> bytes:
    (size,) = _call(f"nvrtcGet{kind}Size", program)
    # The bindings write into a bytes object. The spare byte keeps it clear of Python's shared 1-byte ones.
    buffer = bytes(size + 1)
    _call(f"nvrtcGet{kind}", program, buffer)
    return buffer[:size]


def _read_cache(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == checksum else None
