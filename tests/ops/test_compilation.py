"""The kernels compile with NVRTC, which needs no GPU."""

import gc
import re
from importlib import import_module, resources
from pathlib import Path
from pkgutil import walk_packages

import pytest

import tsm.ops
from tests.ops.builds import built
from tsm.ops._runtime import INDEX_TYPES, OPTIONS, Kernel

for module in walk_packages(tsm.ops.__path__, "tsm.ops."):
    import_module(module.name)
KERNELS = sorted((k for k in gc.get_objects() if type(k) is Kernel), key=lambda k: k.name)
FILES = {kernel.file: [k for k in KERNELS if k.file == kernel.file] for kernel in KERNELS}
every_file = pytest.mark.parametrize("kernels", FILES.values(), ids=FILES)


def test_every_kernel_in_the_sources_is_listed():
    declaration = r"__global__ void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)"
    files = (resources.files("tsm") / "kernels").iterdir()
    names = [name for file in files for name in re.findall(declaration, file.read_text())]
    assert sorted(names) == [kernel.name for kernel in KERNELS]


def assert_compiles(kernels, variants, architecture, index_type):
    """The kernels share a file. What compiled without a warning once is not compiled again."""
    reason = "needs a CUDA build of torch, which brings NVRTC"
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason=reason)
    headers = Path(pytest.importorskip("cuda.pathfinder").find_nvidia_header_directory("cudart"))
    source = kernels[0].source(index_type)
    names = [kernel.expression(variant) for kernel in kernels for variant in variants(kernel)]
    options = [*OPTIONS, f"-arch={architecture}"]

    def build(receipt):
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        flags = [flag.encode() for flag in (*options, f"-I{headers}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(program)
        assert (status, log.decode().strip("\0")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, "")
        receipt.touch()

    toolkit = nvrtc.nvrtcVersion()[1:], [h.read_bytes() for h in sorted(headers.glob("cuda_*16.*"))]
    built((toolkit, source, names, options), ".compiled", build)


@every_file
def test_the_first_and_last_variants_compile_without_warnings(kernels):
    assert_compiles(kernels, lambda k: (k.variants[0], k.variants[-1]), "sm_90a", "int")


@pytest.mark.exhaustive
@pytest.mark.parametrize("index_type", INDEX_TYPES)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a", "sm_120"])
@every_file
def test_every_variant_compiles_without_warnings(kernels, architecture, index_type):
    assert_compiles(kernels, lambda k: k.variants, architecture, index_type)
