"""Compiling the Triton kernels for devices that are not here, launching them, and what happens where that fails."""

import contextlib
import importlib
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rfx
from rfx_torch import _triton
from tests.support import modes, programs, triton_calls

pytestmark = pytest.mark.triton
STREAM = 77


class AsPatched(modes.Torch):
    """torch, on whichever engine the test has arranged for."""

    active = staticmethod(contextlib.nullcontext)


ANY = AsPatched("torch")


def kernels():
    from rfx_torch._triton.launch import Kernel

    modules = [f"rfx_torch._triton.kernels.{name}" for name in ("planning", "moving", "pointwise", "reducing")]
    return [item for name in modules for item in vars(importlib.import_module(name)).values() if type(item) is Kernel]


class Driver:
    """Triton's driver for a device of this architecture. It compiles and loads, and only notes each launch."""

    def __init__(self, architecture):
        self.architecture, self.loaded, self.launches = architecture, [], []
        self.utils = SimpleNamespace(
            load_binary=self.load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return STREAM

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)

    def load_binary(self, name, binary, shared, device):
        assert binary.startswith(b"\x7fELF")
        self.loaded.append(name)
        return name, len(self.loaded), 32, 0, 1024

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launches.append(arguments)


@pytest.fixture
def device(request, tmp_path_factory, monkeypatch):
    """The real engine and compiler over a ``Driver``. No kernel runs, so results hold anything."""
    import triton

    from rfx_torch._triton import launch
    from tests.support import interpreter

    driver = Driver(getattr(request, "param", 90))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "direct", launch.direct)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with contextlib.ExitStack() as stack:
        for kernel in kernels():
            stack.enter_context(mock.patch.dict(kernel._compiled, clear=True))
            stack.enter_context(mock.patch.dict(kernel.function.device_caches, clear=True))
        stack.enter_context(mock.patch.multiple(_triton, _engine=None, _failure=None))
        stack.enter_context(interpreter.on_a_device())
        yield driver


@pytest.fixture(scope="module")
def launches():
    """Few launches that show each kernel with each constant, optional array and dtype that these calls give it."""
    from tests.support import interpreter

    found = []

    def note(kernel, count, arrays, numbers, constants):
        interpreter.interpret(kernel, count, arrays, numbers, constants)
        traits = [raw is None for raw in arrays] + list(constants) + [arrays[0].dtype]
        found.append(({(kernel, *trait) for trait in enumerate(traits)}, (kernel, count, arrays, numbers, constants)))

    mode = ANY
    with interpreter.interpreting(note):
        for shape, dtype in [((3, 70), "bool"), ((2, 3, 8), "bfloat16")]:
            mode.run(triton_calls.moves, triton_calls.batch(shape, dtype))
        for shape, dtype in [((2, 3), "float64"), ((2, 3, 24), "bfloat16"), ((2, 3, 3), "float32")]:
            mode.run_with_gradients(triton_calls.sums, triton_calls.batch(shape, dtype))
        for name in ("gather", "gather_clipped", "pack_nested", "pack_time_major", "attention", "clip"):
            programs.check(mode, programs.PROGRAMS[name])
        x = rfx.from_padded(torch.ones(2, 3), torch.tensor([3, 1]))
        rfx.gather(x, indices=-1, axis=x.dims[1])
        rfx.pad(x, axis=x.dims[0], left=1, mode="reflect")
        ones = rfx.convert_to_tensor(torch.ones(2, 3, requires_grad=True), dims=x.dims)
        sent = rfx.scatter(ones, indices=rfx.range_over_dim(x.dims[1]), indices_dim=x.dims[1], out_dim=x.dims[1])
        packing = rfx.Packing(x.dims)
        (sent.raw_tensor.sum() + rfx.softmax(packing.pack(ones), axis=packing).raw_tensor.sum()).backward()
    chosen, missing = [], set().union(*[traits for traits, _ in found])
    while missing:
        traits, launch = max(found, key=lambda item: len(item[0] & missing))
        chosen.append(launch)
        missing -= traits
    return chosen


@pytest.mark.slow
@pytest.mark.parametrize("device", [75, 90], indirect=True, ids=["sm_75", "sm_90"])
def test_every_kernel_compiles(launches, device):
    for kernel, count, arrays, numbers, constants in launches:
        kernel(0, count, arrays, numbers, *constants)
    assert set(device.loaded) == {kernel.function.__name__ for kernel in kernels()}
    for kernel in kernels():
        for compiled in kernel._compiled.values():
            assert f".target sm_{device.architecture}" in compiled.asm["ptx"]
        assert any("__assertfail" in found.asm["ptx"] for found in kernel._compiled.values()) == kernel.function.debug


def keep(raw, lengths):
    return rfx.from_padded(raw, torch.tensor(lengths)).copy_masked(0)


def test_a_new_width_or_length_compiles_nothing_but_another_alignment_does(device):
    from rfx_torch._triton.kernels import moving

    for shape in [(1, 1, 4), (2, 16, 8), (17, 33, 1000)]:
        keep(torch.ones(shape), [1] * shape[0])
    assert device.loaded == ["tabulate", "keep"]
    for raw in (torch.ones(2, 3, 5), torch.ones(2, 3, 1)):
        keep(raw, [1, 2])
    assert device.loaded == ["tabulate", "keep", "keep"]
    keep(torch.ones(25)[1:].view(2, 3, 4), [1, 2])
    moves = [[f"{op}.global.v4" in k.asm["ptx"] for op in ("ld", "st")] for k in moving.keep._compiled.values()]
    assert moves == [[True, True], [False, False], [False, False]]


def test_a_cuda_graph_loads_no_kernel_and_finds_those_of_its_warm_up(device, monkeypatch):
    from rfx_torch._triton import launch
    from tests.support.counting import capturing

    raw, lengths = torch.ones(2, 3, 4), torch.tensor([1, 2])
    keep(raw, [1, 2])
    monkeypatch.setattr(launch, "capturing", lambda like: True)
    with capturing():
        keep(raw, [1, 2])
        assert len(device.launches) == 2 + 3
        x = rfx.from_padded(raw[..., 0], lengths.int())
        assert rfx.reduce_sum(x, axis=x.dims[1]).to_list() == [1, 2]
    assert (device.loaded, _triton.status()) == (["tabulate", "keep"], "on")


def test_an_older_triton_is_left_alone(device, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.4.0")
    assert "needs triton 3.6 or later" in _triton.status()


def test_a_direct_launch_passes_what_triton_s_own_does(device):
    from rfx_torch._triton.kernels import moving

    arrays = (torch.ones(2, 4), torch.ones(2, 4), torch.tensor([0, 1]))
    for _ in range(2):
        moving.take(0, 3, arrays, (2, 1), 4)
    own, direct = device.launches
    assert direct[:6] == own[:6] and direct[:4] == (3, 1, 1, STREAM)
    assert direct[6:] == (None, None, None, *[raw.data_ptr() for raw in own[9:12]], *own[12:])


def test_a_launcher_that_refuses_a_direct_launch_gets_the_ordinary_one(device):
    from rfx_torch._triton import launch

    def launcher(*arguments):
        if type(arguments[9]) is int:
            raise TypeError("function takes other arguments")
        device.launches.append(arguments)

    device.launcher_cls = lambda source, metadata: launcher
    for _ in range(3):
        keep(torch.ones(2, 3, 4), [1, 2])
    assert (len(device.launches), launch.direct, _triton.status()) == (6, False, "on")


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("get_current_target", AssertionError("libcuda.so cannot found!")),
        ("get_current_target", subprocess.CalledProcessError(1, "gcc")),
        ("launcher_cls", RuntimeError("Failed to find C compiler.")),
    ],
)
def test_where_triton_fails_the_portable_engine_takes_over(device, step, error, capsys):
    setattr(device, step, mock.Mock(side_effect=error))
    programs.check(ANY, programs.PROGRAMS["pack_and_pad"])
    rfx.show_config()
    assert capsys.readouterr().out.endswith(f"\nTriton kernels: off ({type(error).__name__}: {error})\n")
    assert getattr(device, step).call_count == 1


def test_without_triton_the_portable_engine_takes_over(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    programs.check(ANY, programs.PROGRAMS["pack_and_pad"])
    assert _triton.status().startswith("off (ModuleNotFoundError")


def test_show_config_speaks_of_triton_only_once_torch_is_loaded():
    code = "import rfx; rfx.show_config(); import torch; torch.cuda.is_available = bool; rfx.show_config()"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.removeprefix("Triton kernels: ") for line in lines if line.startswith("Triton")] == [
        "off (torch is not loaded)",
        "off (no CUDA device)",
    ]
