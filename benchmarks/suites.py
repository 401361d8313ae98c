"""Which cells run in which setting. Each suite has its own process, since threads and RFX_NATIVE are per process."""

from collections.abc import Callable
from dataclasses import dataclass

from . import frameworks
from .cells import ELEMENTWISE, FORWARD, LAYOUTS, Framework
from .workloads import SHAPES

BACKWARD = "pack + pad + backward"
LARGE = ("speech", "text")


@dataclass
class Suite:
    title: str
    framework: Callable[[str], Framework]  # takes the device
    jobs: tuple[str, ...]
    workloads: tuple[str, ...] = tuple(SHAPES)
    native: bool = True
    peers: bool = False
    any_device: bool = False


def _torch(threads, dtype="float32"):
    return lambda device: frameworks.on_torch(threads, device, dtype)


SUITES = {
    "torch1": Suite("torch, one thread", _torch(1), (*FORWARD, BACKWARD), peers=True, any_device=True),
    "torch2": Suite("torch, two threads", _torch(2), (*FORWARD, BACKWARD), peers=True),
    "tf": Suite("TF eager, two threads", lambda _: frameworks.on_tf(2, False), FORWARD),
    "numpy": Suite("NumPy", lambda _: frameworks.on_numpy(), FORWARD),
    "bfloat16": Suite("torch in bfloat16, one thread", _torch(1, "bfloat16"), FORWARD),
    "layouts": Suite("other layouts, torch, one thread", _torch(1), LAYOUTS),
    "elementwise": Suite("elementwise, torch, one thread", _torch(1), ELEMENTWISE, ("tiny", *LARGE)),
    "portable": Suite(
        "RFX_NATIVE=0, torch, one thread", _torch(1), (*FORWARD, BACKWARD), LARGE, native=False, any_device=True
    ),
    "tf.function": Suite("inside tf.function, two threads", lambda _: frameworks.on_tf(2, True), FORWARD, LARGE),
}


def cells_of(name: str) -> list[tuple[str, str]]:
    suite = SUITES[name]
    return [(w, job) for w in suite.workloads for job in suite.jobs if job != "wrap" or w == "tiny"]
