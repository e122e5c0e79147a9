"""Reports what is installed, runs each op's kernels once, and says what is missing."""

import platform
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from tsm import ops
from tsm.errors import TSMError
from tsm.ops._runtime import cupy_requirement, naming_cupy_cache


class _Finding(NamedTuple):
    subject: str
    text: str
    healthy: bool = True


def report() -> bool:
    """Prints the findings, and returns whether all is well."""
    healthy = True
    for finding in _findings():
        print(f"{finding.subject:<20}{'' if finding.healthy else 'PROBLEM: '}{finding.text}")
        healthy &= finding.healthy
    return healthy


def _findings() -> Iterator[_Finding]:
    yield _Finding("Python", platform.python_version())
    yield _Finding("torch", torch.__version__)
    yield _cuda()
    cupy = _cupy()
    yield cupy
    if torch.cuda.is_available() and cupy.healthy:
        yield from (
            _check(name, partial(_op_results, *case), 1e-4) for name, case in _CASES.items()
        )
        yield _check("fused ResNet", _network_results, 0.02)
    else:
        yield _Finding("kernels", "not run; the layers use their PyTorch references")
    yield _decoder("PyAV", "av", required=True)
    yield _decoder("decord", "decord", required=False)  # last: it upsets a CUDA not yet started


def _cuda() -> _Finding:
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        name = torch.cuda.get_device_name()
        return _Finding("CUDA", f"{torch.version.cuda}, {name} (sm_{major}{minor})")
    if torch.version.cuda:
        return _Finding("CUDA", f"{torch.version.cuda}, but no GPU or no driver for it was found")
    if shutil.which("nvidia-smi"):
        advice = "this torch has none, though a driver is present: see pytorch.org/get-started"
        return _Finding("CUDA", advice, healthy=False)
    return _Finding("CUDA", "none in this torch")


def _cupy() -> _Finding:
    install = f'pip install "{cupy_requirement()}"'
    if find_spec("cupy") is None:
        needed = torch.cuda.is_available()
        return _Finding("CuPy", f"not installed; for a GPU: {install}", healthy=not needed)
    packages = sorted(set(metadata.packages_distributions().get("cupy", [])))
    found = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    reinstall = f"pip uninstall {' '.join(packages)}, then {install}"
    cuda = (torch.version.cuda or "").partition(".")[0]
    if cuda and packages not in (["cupy"], [f"cupy-cuda{cuda}x"]):
        return _Finding("CuPy", f"{found} does not match torch's CUDA: {reinstall}", healthy=False)
    try:
        with naming_cupy_cache():
            version = import_module("cupy").__version__
    except TSMError as error:
        return _Finding("CuPy", str(error), healthy=False)
    except Exception as error:
        return _Finding("CuPy", f"{found} fails to import ({error}): {reinstall}", healthy=False)
    if [int(part) for part in version.split(".")[:2]] < [14, 2]:
        return _Finding("CuPy", f"{found} is too old: {install}", healthy=False)
    if cuda and not import_module("cuda.pathfinder").find_nvidia_header_directory("cudart"):
        install = f'pip install "{cupy_requirement(headers=True)}"'
        return _Finding("CuPy", f"{found} finds no CUDA headers: {install}", healthy=False)
    return _Finding("CuPy", found)


def _decoder(name: str, module: str, required: bool) -> _Finding:
    try:
        return _Finding(name, import_module(module).__version__)
    except (ImportError, OSError, RuntimeError) as error:
        remedy = f"{'' if required else 'optional; '}pip install {module}"
        return _Finding(name, f"not usable ({error}): {remedy}", healthy=not required)


_CASES: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "temporal_shift": (lambda x: ops.temporal_shift(x, 4), [(8, 16, 4, 4)]),
    "conv_shift": (ops.conv_shift, [(4, 1024), (4, 5)]),
    "context_projection": (
        lambda x, padding: ops.context_projection(x, [0, 3, 8], 3, padding_weight=padding),
        [(8, 16), (2, 16)],
    ),
    "im2col, col2im": (lambda x: ops.im2col(x, 3, padding=1), [(2, 3, 8, 8)]),
    "fill_diagonal": (ops.fill_diagonal, [(8, 8), (8,)]),
}


def _op_results(
    op: Callable[..., Tensor], shapes: list[tuple[int, ...]], device: str
) -> list[Tensor]:
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    out = op(*(x.to(device) for x in inputs))
    return [out, *torch.autograd.grad(out.square().sum(), inputs)]


def _network_results(device: str) -> list[Tensor]:
    from tsm.inference.engine import Engine
    from tsm.models.network import TSM

    model, clips = (
        TSM(8, "resnet18", num_segments=2).to(device),
        torch.randn(2, 2, 3, 64, 64).to(device),
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits = model(clips)
        (grad,) = torch.autograd.grad(logits.square().sum(), model.backbone.bn1.weight)
        return [logits, grad, Engine(model, "fp32")(clips)]


def _check(name: str, results_on: Callable[[str], list[Tensor]], tolerance: float) -> _Finding:
    """Compares the GPU with the CPU, forward and backward."""

    def results(device: str) -> list[Tensor]:
        torch.manual_seed(0)
        return [x.detach().cpu() for x in results_on(device)]

    try:
        pairs = zip(results("cuda"), results("cpu"), strict=True)
    except Exception as error:
        return _Finding(name, f"{type(error).__name__}: {error}", healthy=False)
    if not all((ours - true).norm() <= tolerance * true.norm() for ours, true in pairs):
        return _Finding(name, "kernels ran, but differ from the reference", healthy=False)
    return _Finding(name, "kernels ran and match the reference")
