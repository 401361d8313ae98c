"""Which cells run in which setting. Each suite has its own process, since threads and RFX_NATIVE are per process."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

from . import frameworks, spellings, workloads
from .cells import ELEMENTWISE, FORWARD, LAYOUTS, Cell, Framework, Library
from .everyday import cells as everyday
from .everyday import inputs, jitted
from .models.lengths import SHUFFLED, SORTED, TINY
from .race import Rival
from .workloads import SHAPES

BACKWARD = "pack + pad + backward"
LARGE = ("speech", "text")
POST_TRAINING = ("discounted returns", "packed returns", "mean with a mask", "variance with a mask")
POST_TRAINING += ("log_softmax with a mask", "log_sigmoid", "softplus", "logaddexp")
POST_TRAINING += ("to_attention_mask, left", "sums by segment")
ON_A_GPU = {"long": (48, 4000, 1024)}


def _op_rivals(workload, job, framework, peers):
    return Cell(workloads.make(SHAPES[workload]), framework, [Library(), *peers]).rivals(job)


@functools.lru_cache(1)
def _inputs(workload):
    return inputs.make(workloads.make((SHAPES | ON_A_GPU)[workload]))


def _everyday_rivals(workload, job, framework, peers):
    return everyday.rivals(job, _inputs(workload), framework)


def _jitted_rivals(workload, job, framework, peers):
    return jitted.rivals(job, _inputs(workload), framework)


def _spelling_rivals(workload, job, framework, peers):
    return spellings.rivals(job, workloads.make(SHAPES[workload]), framework)


def _model_rivals(workload, job, framework, peers, compiled=False):
    from .models import on_torch

    return on_torch.rivals(workload, job, compiled)


def _gpu_model_rivals(workload, job, framework, peers):
    from .models import on_gpu

    return on_gpu.rivals(workload, job, framework.device)


def _graph_rivals(workload, job, framework, peers):
    from .models import on_gpu

    return on_gpu.graph_rivals(workload, framework.device)


def _jax_model_rivals(workload, job, framework, peers):
    from .models import on_jax

    return on_jax.rivals(workload)


def _post_training_rivals(workload, job, framework, peers):
    from . import post_training

    return post_training.call_rivals(job) if workload == "episodes" else post_training.update_rivals(job)


def _jax_on_one_core(device):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return frameworks.on_jax()


@dataclass
class Suite:
    title: str
    framework: Callable[[str], Framework]  # takes the device
    jobs: tuple[str, ...]
    workloads: tuple[str, ...] = tuple(SHAPES)
    native: bool = True
    peers: bool = False
    any_device: bool = False
    on_the_host: bool = True
    rivals: Callable[[str, str, Framework, list[Library]], list[Rival]] = _op_rivals  # of a workload and a job
    patience: float = math.inf  # seconds after which a slow cell makes do with fewer rounds


def _torch(threads, dtype="float32"):
    return lambda device: frameworks.on_torch(threads, device, dtype)


_everyday = functools.partial(Suite, rivals=_everyday_rivals, patience=1.5)

SUITES = {
    "models": Suite(
        "whole models by their padding, torch, one thread",
        _torch(1),
        ("Conformer", "TransformerEncoder", "BiLSTM", "beam search"),
        (SHUFFLED, SORTED, TINY),
        rivals=_model_rivals,
        patience=8,
    ),
    "models-compiled": Suite(
        "whole models with a total, under torch.compile, one thread",
        _torch(1),
        ("Conformer", "TransformerEncoder"),
        (SHUFFLED,),
        rivals=functools.partial(_model_rivals, compiled=True),
    ),
    "models-gpu": Suite(
        "whole models by their padding, torch in bfloat16",
        _torch(1),
        ("Conformer", "TransformerEncoder", "BiLSTM"),
        (SHUFFLED, SORTED),
        any_device=True,
        on_the_host=False,
        rivals=_gpu_model_rivals,
    ),
    "models-gpu-graph": Suite(
        "a training step with a total, as one CUDA graph, in bfloat16",
        _torch(1),
        ("TransformerEncoder",),
        (SHUFFLED,),
        any_device=True,
        on_the_host=False,
        rivals=_graph_rivals,
    ),
    "models-jax": Suite(
        "a model with a total, under jax.jit, one core",
        _jax_on_one_core,
        ("transformer block",),
        (SHUFFLED,),
        rivals=_jax_model_rivals,
    ),
    "models-grpo": Suite(
        "an update of GRPO against padded micro-batches, torch, one thread",
        _torch(1),
        ("as generated", "sorted"),
        ("completions",),
        rivals=_post_training_rivals,
        patience=8,
    ),
    "post-training": Suite(
        "calls of post-training, torch, one thread",
        _torch(1),
        POST_TRAINING,
        ("episodes",),
        rivals=_post_training_rivals,
        patience=1.5,
    ),
    "everyday": _everyday(
        "everyday calls, torch, one thread", _torch(1), everyday.EVERYDAY, ("tiny", *LARGE), any_device=True
    ),
    "everyday-model": _everyday("calls of a model's body, torch, one thread", _torch(1), everyday.MODEL, ("speech",)),
    "everyday-gpu": _everyday(
        "everyday calls, torch in bfloat16",
        _torch(1, "bfloat16"),
        everyday.EVERYDAY,
        (*LARGE, *ON_A_GPU),
        any_device=True,
        on_the_host=False,
    ),
    "everyday-tf": _everyday(
        "everyday calls, TF eager, one thread", lambda _: frameworks.on_tf(1, False), everyday.EVERYDAY, ("speech",)
    ),
    "everyday-tf.function": _everyday(
        "everyday calls inside tf.function, one thread",
        lambda _: frameworks.on_tf(1, True),
        everyday.EVERYDAY_IN_A_GRAPH,
        ("speech",),
    ),
    "everyday-jax": _everyday(
        "everyday calls under jax.jit",
        lambda _: frameworks.on_jax(),
        jitted.JOBS,
        ("tiny", *LARGE),
        rivals=_jitted_rivals,
    ),
    "spellings": Suite(
        "spellings, torch, one thread", _torch(1), spellings.SPELLINGS, ("tiny",), rivals=_spelling_rivals
    ),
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
    return [(w, job) for w in suite.workloads for job in suite.jobs]
