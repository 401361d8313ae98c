"""Compiling the Triton kernels for devices that are not here, launching them, and what happens where that fails."""

import contextlib
import errno
import logging
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rfx
from rfx_torch import _triton
from tests.support import modes, programs, triton_calls
from tests.support.triton_calls import kernels

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::UserWarning:triton.*")]
STREAM, AMD = 77, "gfx942"


class AsPatched(modes.Torch):
    """torch, on whichever engine the test has arranged for."""

    active = staticmethod(contextlib.nullcontext)


ANY = AsPatched("torch")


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

        return GPUTarget("hip", AMD, 64) if self.architecture == AMD else GPUTarget("cuda", self.architecture, 32)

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
    monkeypatch.setattr(launch, "_ROCM", driver.architecture == AMD)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with contextlib.ExitStack() as stack:
        for kernel in kernels():
            stack.enter_context(mock.patch.dict(kernel._compiled, clear=True))
            stack.enter_context(mock.patch.dict(kernel.function.device_caches, clear=True))
        stack.enter_context(mock.patch.multiple(_triton, _engine=None, _failure=None, _warnings_left=2))
        stack.enter_context(interpreter.on_a_device())
        driver.reports = stack.enter_context(mock.patch.object(logging.getLogger("rfx"), "handle")).call_args_list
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


def test_the_installed_triton_is_one_that_is_launched_directly():
    """For a new release, compare its launchers and what it specialises on with launch.py, and add it there."""
    from rfx_torch._triton import launch

    assert launch.direct


@pytest.mark.parametrize("device", [90, AMD], indirect=True)
def test_a_kept_kernel_is_the_one_that_triton_would_choose(device):
    from rfx_torch._triton.kernels import planning
    from rfx_torch._triton.launch import OPTIONS

    # No page of the large arrays is touched.
    small, most, large = [torch.empty(count, dtype=torch.int32) for count in (8, 2**29 - 1, 2**29)]
    table, chosen = torch.empty(9, dtype=torch.int64), set()
    for lengths, numbers in [(small, 1), (small, 16), (small, 2**40), (small[1:], 3), (most, 3), (large[:8], 3)] * 2:
        planning.tabulate(0, 1, (table, lengths), (numbers, numbers, 0))
        planning.tabulate.function[1, 1, 1](table, lengths, numbers, numbers, 0, **OPTIONS)
        ours, its_own = [arguments[4] for arguments in device.launches[-2:]]
        assert ours == its_own
        chosen.add(ours)
    assert len(chosen) == (3 if device.architecture == AMD else 2)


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
    assert [str(error) in report.args[0].getMessage() for report in device.reports] == [True]


def failing_once(function, error):
    errors = [error]

    def call(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return call


def summed():
    """Its lengths are the host's, so no result rests on a kernel that the Driver has only noted."""
    x = rfx.from_padded(torch.ones(2, 3, 4), [1, 2])
    return x.copy_masked(0).raw_tensor.sum().item()


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("load_binary", RuntimeError("Triton Error [CUDA]: out of memory")),
        ("load_binary", RuntimeError("Triton Error [HIP]:  Code: 2, Messsage: out of memory")),
        ("launcher_cls", OSError(errno.ENOMEM, "Cannot allocate memory")),
        ("launcher_cls", MemoryError()),
        ("launcher_cls", DeprecationWarning("this will go")),
    ],
    ids=repr,
)
def test_after_an_error_that_may_pass_only_that_call_falls_back(device, step, error):
    owner = device.utils if step == "load_binary" else device
    setattr(owner, step, failing_once(getattr(owner, step), error))
    assert summed() == 12 and device.launches == []
    summed(), summed()
    assert [arguments[4] for arguments in device.launches] == [1, 1]
    assert (device.loaded, _triton.status(), device.reports) == (["keep"], "on", [])


def test_a_driver_that_had_no_memory_is_asked_again(device):
    device.get_current_target = failing_once(device.get_current_target, MemoryError())
    assert _triton.status().startswith("off (for now") and _triton.status() == "on"


def test_a_warning_that_ends_each_compilation_turns_the_kernels_off_at_last(device, monkeypatch, tmp_path):
    from triton.compiler.code_generator import CodeGenerator

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CodeGenerator, "visit_Assign", lambda *_: warnings.warn("this will go", stacklevel=1))
    with warnings.catch_warnings(action="error"):
        found = [(summed(), _triton.status()[:3], len(device.reports)) for _ in range(4)]
    assert found == [(12, "on", 0)] * 2 + [(12, "off", 1)] * 2


def test_without_triton_the_portable_engine_takes_over(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    programs.check(ANY, programs.PROGRAMS["pack_and_pad"])
    assert _triton.status().startswith("off (ModuleNotFoundError")


@pytest.mark.again
def test_show_config_speaks_of_triton_only_once_torch_is_loaded():
    code = "import rfx; rfx.show_config(); import torch; torch.cuda.is_available = bool; rfx.show_config()"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.removeprefix("Triton kernels: ") for line in lines if line.startswith("Triton")] == [
        "off (torch is not loaded)",
        "off (no CUDA device)",
    ]
