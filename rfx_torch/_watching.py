"""Seeing which layers a user's function calls, wherever it holds them."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

_BATCH_NORMS = (functional.batch_norm, torch.batch_norm, torch.ops.aten.batch_norm.default)  # the last after an export
_NORMALISING = (*_BATCH_NORMS, torch.batch_norm_stats, functional.instance_norm)


def _statistics_in(function: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """What a call of torch's does, if it takes statistics over the rows."""
    if function in _BATCH_NORMS and (args[5] if len(args) > 5 else kwargs.get("training", False)):
        return "takes batch statistics, as BatchNorm1d and its kin do in training"
    if function is torch.batch_norm_stats:
        return "takes batch statistics, as SyncBatchNorm does in training"
    if function is functional.instance_norm and (args[5] if len(args) > 5 else kwargs.get("use_input_stats", True)):
        if (args[1] if len(args) > 1 else kwargs.get("running_mean")) is not None:
            return "takes batch statistics, as InstanceNorm1d and its kin do with track_running_stats"
    return None


class StatisticsRefused(TorchFunctionMode):
    """Unlike a hook, a mode sees functions as well as modules, in this thread only, and under torch.compile too."""

    def __init__(self, why: str) -> None:
        super().__init__()
        self._why = why

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _NORMALISING and (found := _statistics_in(function, args, kwargs)) is not None:
            raise ValueError(f"apply: fn {found}, {self._why}")
        return function(*args, **kwargs)


@contextlib.contextmanager
def sharding_refused(why: str) -> Iterator[None]:
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        yield
        return
    fsdp, thread = sys.modules.get("torch.distributed.fsdp"), threading.get_ident()  # whoever shards has imported it
    sharded = () if fsdp is None else (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)

    def check(module: torch.nn.Module, inputs: Any) -> None:
        shared = isinstance(module, (torch.nn.parallel.DistributedDataParallel, *sharded))
        if shared and threading.get_ident() == thread:
            raise ValueError(f"apply: fn calls {type(module).__name__}, which all ranks must call equally often, {why}")

    with register_module_forward_pre_hook(check):
        yield
