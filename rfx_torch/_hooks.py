"""Every private name of torch's that rfx relies on. A test fails when one of them goes, or changes its meaning."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.data._utils import pin_memory, worker

has_storage = torch._C._has_storage
is_view, is_zero = torch.Tensor._is_view, torch.Tensor._is_zerotensor
jit_tracing = torch._C._is_tracing
transformed = torch._C._are_functorch_transforms_active
dispatch_modes = torch._C._len_torch_dispatch_stack
outside_transforms = torch._C._DisableFuncTorch
check = torch._check
assert_async = torch._assert_async
masked_index = torch.ops.aten._unsafe_masked_index
ctc_forward, ctc_backward = torch.ops.aten._ctc_loss, torch.ops.aten._ctc_loss_backward
pin_nest = pin_memory.pin_memory
WorkerInfo = worker.WorkerInfo
# What maybe_mark_dynamic and mark_unbacked set on a tensor. torch has no call that takes them back.
DYNAMIC, UNSEEN = "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices"
_KEYS = torch._C._TorchDispatchModeKey
_RECORDING_MODES = (_KEYS.FAKE, _KEYS.PROXY, _KEYS.FUNCTIONAL)


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def recording_graph() -> bool:
    """Whether this thread runs under the dispatch modes by which torch exports, or traces with make_fx."""
    return dispatch_modes() > 0 and any([torch._C._get_dispatch_mode(key) is not None for key in _RECORDING_MODES])


def plain_apply(function: type[torch.autograd.Function]) -> Any:
    """``function.apply`` without its preparations for torch.func, which take longer than a small move."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def fake_mode() -> Any:
    """The mode of the export that is running: each has its own."""
    return torch._C._get_dispatch_mode(_KEYS.FAKE)


def of_all_batches(raw: torch.Tensor) -> torch.Tensor:
    """The array inside all of torch.func's wrappers, which has one more axis for each vmap."""
    while torch._C._functorch.is_functorch_wrapped_tensor(raw):
        raw = torch._C._functorch.get_unwrapped(raw)
    return raw


def unwrapped(raw: torch.Tensor) -> torch.Tensor | None:
    """The array inside torch.func's wrappers, or None if one of them is vmap's."""
    while torch._C._functorch.is_functorch_wrapped_tensor(raw):
        if torch._C._functorch.is_batchedtensor(raw):
            return None
        raw = torch._C._functorch.get_unwrapped(raw)
    return raw


def forward_hooks(module: torch.nn.Module) -> tuple[list[tuple[Any, bool]], list[tuple[Any, bool]]]:
    """A module's own hooks before and after its ``forward``, each with whether it takes the keyword arguments."""
    before = [(hook, key in module._forward_pre_hooks_with_kwargs) for key, hook in module._forward_pre_hooks.items()]
    return before, [(hook, key in module._forward_hooks_with_kwargs) for key, hook in module._forward_hooks.items()]


def has_hooks(module: torch.nn.Module) -> bool:
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks) > 0


def backward_hooks(module: torch.nn.Module) -> Any:
    """What attaches them to its arguments and result. None if it has none, and False if one is of the old kind."""
    if len(module._backward_pre_hooks) + len(module._backward_hooks) == 0:
        return None
    full, deprecated = module._get_backward_hooks()
    return len(deprecated) == 0 and torch.utils.hooks.BackwardHook(module, full, module._get_backward_pre_hooks())


def set_worker_info(info: Any) -> None:
    """Set what ``get_worker_info`` returns."""
    worker._worker_info = info


def dynamo_errors() -> Any:
    return torch._dynamo.exc


def capturing_sizes() -> Any:
    """A context in which a size that depends on values does not break the graph."""
    return torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)


def run_whole_after_a_break(function: Any) -> None:
    """torch.compile still traces calls of this function. But if it breaks its graph in one, it runs that call eagerly,
    instead of compiling each function on the way to the break in two more pieces."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def compiling_backward_at_once() -> Any:
    import torch._functorch.config

    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)


def mode_options(mode: str, dynamic: bool | None) -> dict[str, Any]:
    return torch._inductor.list_mode_options(mode, dynamic)
