"""Runs the real launchers and kernel sources on CPU tensors, so that CI checks their logic.

It cannot show races, speed or anything about streams: those need the tests marked `gpu`.
"""

import ctypes
import functools
import subprocess
from pathlib import Path

import numpy as np
import torch

from tests.ops.builds import built
from tsm.ops._runtime import THREADS, index_type

HEADER = Path(__file__).with_name("emulator.h")
ENTRY_POINTS = """
extern "C" int parameter_sizes(int* sizes) { return emulator::parameter_sizes(KERNEL, sizes); }
extern "C" bool launch(unsigned blocks, unsigned threads, unsigned shared, unsigned cluster,
                       void** values) {
    return emulator::launch<KERNEL>(blocks, threads, shared, cluster, values);
}
"""
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-fvisibility-inlines-hidden", "-fno-gnu-unique"]
FLAGS += ["-U_FORTIFY_SOURCE"]  # it forbids a jump from one stack to another
# A misaligned pack, which a GPU would refuse, or an index that overflows stops the process.
CHECKS = ["-fsanitize=alignment,signed-integer-overflow", "-fno-sanitize-recover"]
# The C++ library is not needed, and to link it takes as long as to compile a kernel.
LIBRARIES = ["-nodefaultlibs", "-lubsan", "-lm", "-lc", "-lgcc"]


@functools.cache
def compiler_version():
    return subprocess.run(["g++", "-v"], capture_output=True).stderr


def compiled(source, suffix, *options):
    def build(path):
        path.with_name("source").write_text(source)
        command = ["g++", *FLAGS, *CHECKS, *options, "source", *LIBRARIES, "-o", path]
        done = subprocess.run(command, cwd=path.parent, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr

    return built((compiler_version(), FLAGS, CHECKS, LIBRARIES, options, source), suffix, build)


def compile_library(source):
    header = compiled(HEADER.read_text(), ".gch", "-c", "-xc++-header")
    return ctypes.CDLL(compiled(source, ".so", "-shared", "-include", f"../{header.stem}", "-xc++"))


@functools.cache
def available():
    """Asks nothing of the header, so that a mistake in it fails the tests and skips none."""
    try:
        probe = "#include <ucontext.h>\n_Float16 half; auto start = makecontext;"
        compiled(probe, ".so", "-shared", "-xc++")
    except (OSError, AssertionError):
        return False
    return True


@functools.cache
def load(kernel, variant, index):
    entry_points = ENTRY_POINTS.replace("KERNEL", kernel.expression(variant))
    library = compile_library(kernel.source(index) + entry_points)
    library.launch.restype = ctypes.c_bool
    return library


def as_array(argument):
    """The bytes that CuPy would pass."""
    if isinstance(argument, torch.Tensor):
        return np.array(argument.data_ptr())
    return np.array(0 if argument is None else argument)


def launch(
    kernel, variant, blocks, *args, extent, threads=THREADS, shared=0, early=False, cluster=1
):
    assert 0 < blocks < 2**31 and 0 < threads <= 1024 and shared <= kernel.max_shared
    library = load(kernel, variant, index_type(extent))
    values = [as_array(argument) for argument in args]
    sizes = (ctypes.c_int * 64)()
    count = library.parameter_sizes(sizes)
    assert [value.nbytes for value in values] == [max(size, 8) for size in sizes[:count]]
    pointers = (ctypes.c_void_p * count)(*(value.ctypes.data for value in values))
    assert library.launch(blocks, threads, shared, cluster, pointers), (
        "wrote past its shared memory"
    )


@functools.cache
def register_on_cpu():
    """Sends CPU tensors that reach a CUDA-only op to its launcher."""
    library = torch.library.Library("tsm", "IMPL")
    cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("tsm::") and torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CUDA"
        ):
            op = getattr(torch.ops.tsm, name.removeprefix("tsm::")).default
            library.impl(op, functools.partial(op.redispatch, cuda), "CPU")
    return library
