"""Compiles `kernels/*.cu` through CuPy on first use, and launches them on torch's stream."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import resources
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tsm.errors import TSMError

THREADS = 256
PACK_BYTES = 16
SHARED_BYTES = 48 * 1024  # what a block may have without asking
OPTIONS = ("--std=c++17",)
INDEX_TYPES = ("int", "long long")
INT_EXTENT = 2**29  # leaves room in an int for the sum of a few indices

# Kernels that only move elements take them as integers of the same size.
WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned int", 8: "unsigned long long"}
SCALARS = {
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}

Variant = tuple[str | int, ...]
"""A kernel's template arguments."""


class _Stream(NamedTuple):
    """All that CuPy reads of a stream. Its own wrapper would cost as much as the launch."""

    ptr: int


_stream = functools.lru_cache(maxsize=64)(_Stream)


@contextmanager
def naming_cupy_cache() -> Iterator[None]:
    """CuPy makes its cache when it is imported, and writes to it after each compilation."""
    try:
        yield
    except OSError as error:
        raise TSMError(
            f"CuPy cannot keep its compiled kernels ({error}): "
            "set CUPY_CACHE_DIR to a folder that you can write to"
        ) from error


class Kernel:
    """A kernel template in `kernels/<file>.cu`, with every variant that may be launched."""

    def __init__(
        self,
        file: str,
        name: str,
        variants: Iterable[Variant],
        max_shared: int = SHARED_BYTES,
        headers: tuple[str, ...] = (),
    ) -> None:
        self.file, self.name, self.variants = file, name, tuple(dict.fromkeys(variants))
        self.max_shared, self.headers = max_shared, ("common", *headers)
        self._loaded: dict[tuple[Variant, str, int], Callable[..., None]] = {}

    def source(self, index_type: str) -> str:
        """Headers are joined on, not included, so that CuPy's disk cache sees their changes."""
        folder = resources.files("tsm") / "kernels"
        if not folder.is_dir():
            raise TSMError(
                f"{folder} is not a folder: tsm was installed from a checkout without symbolic "
                "links. Clone it with `git clone -c core.symlinks=true` and install it again."
            )
        return f"using Index = {index_type};\n" + "".join(
            f'#line 1 "{name}"\n{(folder / name).read_text(encoding="utf-8")}'
            for name in (*(f"{header}.cuh" for header in self.headers), f"{self.file}.cu")
        )

    def expression(self, variant: Variant) -> str:
        assert variant in self.variants, f"{self.name} does not list the variant {variant}"
        return f"{self.name}<{', '.join(map(str, variant))}>"

    def launch(
        self,
        variant: Variant,
        blocks: int,
        *args: Any,
        extent: int,
        threads: int = THREADS,
        shared: int = 0,
        early: bool = False,
        cluster: int = 1,
    ) -> None:
        """Runs on the device of the first argument. None is a null pointer.

        `extent` bounds every index and length, and decides how wide the kernel's `Index` is. An
        `early` kernel calls `wait_for_turn`, so a graph may start it before the last has ended.
        A `cluster` of several blocks needs `has_launch_options`.
        """
        device = args[0].get_device()
        values = tuple([arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args])
        # The public forms of these calls build Python objects, and take several times as long.
        previous = torch.cuda._exchange_device(device)
        try:
            key = (variant, index_type(extent), device)
            kernel = self._loaded.get(key) or self._loaded.setdefault(key, self._load(*key[:2]))
            stream = _stream(torch._C._cuda_getCurrentRawStream(device))
            early = (
                early and torch.cuda.is_current_stream_capturing() and has_launch_options(device)
            )
            if early:
                shared = max(shared, min(_even_share(blocks, device), self.max_shared))
            if early or cluster > 1:
                _launch_with_options(
                    kernel, blocks, threads, shared, stream, values, early, cluster
                )
            else:
                kernel((blocks,), (threads,), values, shared_mem=shared, stream=stream)
        finally:
            if previous != device:
                torch.cuda._maybe_exchange_device(previous)

    @naming_cupy_cache()
    def _load(self, variant: Variant, index_type: str) -> Callable[..., None]:
        import cupy

        name, options = self.expression(variant), OPTIONS + _wgmma_options(self)
        module = cupy.RawModule(
            code=self.source(index_type), options=options, name_expressions=[name]
        )
        function = module.get_function(name)
        if self.max_shared > SHARED_BYTES:
            card: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
            limit = card.shared_memory_per_block_optin
            function.max_dynamic_shared_size_bytes = min(self.max_shared, limit)
        return function


@functools.cache
def has_launch_options(device: torch.device | int) -> bool:
    """Early starts and clusters. CuPy cannot ask for them.

    NVIDIA's bindings can, which torch brings on Linux.
    """
    return torch.cuda.get_device_capability(device) >= (9, 0) and bool(
        find_spec("cuda") and find_spec("cuda.bindings")
    )


def _even_share(blocks: int, device: int) -> int:
    """Bytes of shared memory that leave a processor no room for more than its share of the blocks.

    Early blocks go wherever there is room first, and would crowd the processors that are idle.
    """
    card: Any = torch.cuda.get_device_properties(device)
    return card.shared_memory_per_block_optin // (ceil_div(blocks, card.multi_processor_count) + 1)


def _launch_with_options(
    kernel: Any,
    blocks: int,
    threads: int,
    shared: int,
    stream: _Stream,
    values: tuple[Any, ...],
    early: bool,
    cluster: int,
) -> None:
    from cuda.bindings import driver

    start, size = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    start.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    start.value.programmaticStreamSerializationAllowed = early
    size.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = cluster, 1, 1
    config, attributes = driver.CUlaunchConfig(), [start, size] if cluster > 1 else [start]
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, driver.CUstream(stream.ptr)
    config.attrs, config.numAttrs = attributes, len(attributes)
    arguments = [np.array(0 if value is None else value) for value in values]
    addresses = np.array([argument.ctypes.data for argument in arguments], np.uint64)
    function = driver.CUfunction(kernel.kernel.ptr)
    (status,) = driver.cuLaunchKernelEx(config, function, addresses.ctypes.data, 0)
    if status:
        raise RuntimeError(f"{kernel.name} could not be launched: {status!r}")


@naming_cupy_cache()
def has_wgmma(device: torch.device | None = None) -> bool:
    """CuPy adds its own -arch after ours, and an older NVRTC refuses to be told twice."""
    from cupy.cuda import nvrtc

    return torch.cuda.get_device_capability(device) == (9, 0) and nvrtc.getVersion() >= (12, 9)


def _wgmma_options(kernel: Kernel) -> tuple[str, ...]:
    return ("-arch=sm_90a",) if "tensor_cores" in kernel.headers and has_wgmma() else ()


@naming_cupy_cache()
def unpooled_stream() -> torch.cuda.Stream:
    """On the current device, and for good. torch's own streams are 32, which all code shares."""
    from cupy.cuda import runtime

    return torch.cuda.ExternalStream(runtime.streamCreateWithFlags(runtime.streamNonBlocking))


def index_type(extent: int) -> str:
    return INDEX_TYPES[extent >= INT_EXTENT]


def cupy_requirement(headers: bool = sys.platform == "win32") -> str:
    """The CuPy that matches torch's CUDA, as pip takes it. On Linux torch brings CUDA's headers."""
    extra = "[ctk]" if headers else ""
    if (torch.version.cuda or "").startswith("12."):
        return f"cupy-cuda12x{extra}>=14.2,<14.3"
    return f"cupy-cuda13x{extra}>=14.2"


@functools.cache
def _find_cupy() -> bool:
    if find_spec("cupy") is not None:
        return True
    warnings.warn(
        "CuPy is not installed, so tsm runs its slower PyTorch references on the GPU. "
        f'Install it with: pip install "{cupy_requirement()}"',
        stacklevel=1,
    )
    return False


@torch.compiler.assume_constant_result
def has_cupy() -> bool:
    """Whether kernels can be compiled. Warns once if CuPy is all that is missing."""
    return torch.version.cuda is not None and _find_cupy()


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The header's `Sum`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def pack_widths(size: int) -> list[int]:
    """Every width that a pack of elements of `size` bytes can have."""
    return [width for width in (1, 2, 4, 8, 16) if size * width <= PACK_BYTES]


FLOAT_WORD_PACKS = [(WORDS[size], n) for size in (2, 4, 8) for n in pack_widths(size)]
SCALAR_PACKS = [(name, n) for dtype, name in SCALARS.items() for n in pack_widths(dtype.itemsize)]
WHOLE_PACKS = {
    dtype: (SCALARS[dtype], PACK_BYTES // dtype.itemsize)
    for dtype in (torch.float16, torch.bfloat16, torch.float32)
}
"""The variants of the kernels inside a ResNet, which take what `packed_nhwc` returns."""


def packed_nhwc(x: Tensor) -> Tensor:
    """Dense, channels_last and starting at a whole pack."""
    x = x.contiguous(memory_format=torch.channels_last)
    return x.clone() if x.data_ptr() % PACK_BYTES else x


def pack_width(x: Tensor, *lengths: int) -> int:
    """The most elements of x that one aligned access can move, and that divides all the lengths."""
    return math.gcd(PACK_BYTES, x.data_ptr(), math.gcd(*lengths) * x.itemsize) // x.itemsize


def struct(*fields: int) -> np.void:
    """A C struct of 64-bit integers, which CuPy passes by value."""
    return np.array([field % 2**64 for field in fields], np.uint64).view(_struct_type(len(fields)))[
        0
    ]


@functools.cache
def _struct_type(fields: int) -> np.dtype:
    return np.dtype([(f"field{i}", np.uint64) for i in range(fields)])


def divisor_fields(*values: int) -> Iterator[int]:
    """The fields of the header's `Divisor`. Rounded up, a reciprocal is exact for any Index."""
    for value in values:
        shift = (value - 1).bit_length()
        yield from (value, shift, *(ceil_div(2 ** (bits + shift), value) for bits in (31, 63)))


@functools.lru_cache(maxsize=4096)
def divisor(value: int) -> np.void:
    return struct(*divisor_fields(value))
