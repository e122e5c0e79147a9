"""Every variant of every kernel compiles with NVRTC, which needs no GPU."""

import gc
import re
from importlib import import_module, resources
from pkgutil import iter_modules

import pytest

import tsm.ops
from tsm.ops._runtime import INDEX_TYPES, OPTIONS, Kernel

for module in iter_modules(tsm.ops.__path__):
    import_module(f"tsm.ops.{module.name}")
KERNELS = sorted((k for k in gc.get_objects() if type(k) is Kernel), key=lambda k: k.name)


def test_every_kernel_in_the_sources_is_listed():
    declaration = r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)"
    files = (resources.files("tsm") / "kernels").iterdir()
    names = [name for file in files for name in re.findall(declaration, file.read_text())]
    assert sorted(names) == [kernel.name for kernel in KERNELS]


@pytest.mark.parametrize("index_type", INDEX_TYPES)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_compiles_without_warnings(kernel, architecture, index_type):
    reason = "needs a CUDA build of torch, which brings NVRTC"
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason=reason)
    headers = pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart")
    _, program = nvrtc.nvrtcCreateProgram(
        kernel.source(index_type).encode(), b"kernel.cu", 0, [], []
    )
    for variant in kernel.variants:
        nvrtc.nvrtcAddNameExpression(program, kernel.expression(variant).encode())
    options = [*OPTIONS, f"-arch={architecture}", f"-I{headers}"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert (status, log.decode().strip("\0")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, "")
