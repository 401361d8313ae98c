"""How a model has to be called on packed rows. That is found by running it, so wrappers and subclasses need no care."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from rfx.data import collate_rows

from ..attention.register import register_attention
from ..inputs import NO_LABEL, transformers_inputs
from ..packing_safe import assert_packing_safe, evaluating, plain_tokens, run, text_config
from .settings import OP

_SHORT_ROW = 32


class Traits(NamedTuple):
    first_position: int
    positions: int | None  # the longest sequence, if the model looks its positions up in a table
    causal: bool  # whether the loss shifts the labels
    switches_attention: bool  # whether "rfx" stands in for the model's own attention
    skips_logits: bool  # whether it takes the arguments of `only_labelled`
    parameters: frozenset[str]  # of its forward


def traits_of(model: Any, row_length: int, keep_attention: bool) -> Traits:
    """Raises if the model mixes packed sequences. It is left as it was."""
    first = _first_position(model, min(row_length, _SHORT_ROW))
    has_sdpa = getattr(text_config(model), "_attn_implementation", None) == "sdpa"
    switches = has_sdpa and not keep_attention and _agrees_by_sequence(model, first, row_length)
    if not switches:
        assert_packing_safe(model, position_ids_start=first, row_length=row_length)
    with evaluating(model), attending(model, switches):
        causal = _shifts_labels(model)
        skips = causal and _skips_logits(model, first)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # as PEFT's wrappers have it
    parameters = frozenset(inspect.signature(inner.forward).parameters)
    return Traits(first, _positions(model, first), causal, switches, skips, parameters)


@contextmanager
def attending(model: Any, by_sequence: bool) -> Iterator[None]:
    """Only for a while, so that checkpoints, copies and calls of `generate` find the model as its user made it."""
    if not by_sequence:
        yield
        return
    config = text_config(model)
    own, config._attn_implementation = config._attn_implementation, "rfx"
    try:
        yield
    finally:
        config._attn_implementation = own


def only_labelled(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs with which a causal model runs its head only where the next token has a label."""
    targets = torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=NO_LABEL)
    wanted = targets != NO_LABEL
    return {**inputs, "logits_to_keep": wanted, "shift_labels": targets[wanted]}


def _first_position(model: Any, length: int) -> int:
    """0, or as in RoBERTa and its kin the one behind the id of padding."""
    try:
        assert_packing_safe(model, row_length=length)
    except AssertionError:
        pad = getattr(text_config(model), "pad_token_id", None)
        if isinstance(pad, int) and 0 <= pad < 4:
            with suppress(AssertionError):
                assert_packing_safe(model, position_ids_start=pad + 1, row_length=length)
                return pad + 1
        raise
    return 0


def _positions(model: Any, first: int) -> int | None:
    """Rotary positions go on beyond the config's limit. Trying it out would end the process on a GPU."""
    config = text_config(model)
    count = getattr(config, "max_position_embeddings", None)
    if not isinstance(count, int) or any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta")):
        return None
    tokens = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding) and each is not tokens]
    learned = any(0 <= table.num_embeddings - count <= 2 for table in tables)  # OPT and BART skip two entries
    fixed = any(buffer.ndim == 2 and len(buffer) == count for buffer in model.buffers())
    return count - first if learned or fixed else None


class _Switching(torch.nn.Module):
    """Attends by sequence in packed rows only, so the check compares that with the model's own attention."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config

    def forward(self, **inputs: Any) -> Any:
        with attending(self.model, "cu_seq_lens_q" in inputs):
            return self.model(**inputs)


def _agrees_by_sequence(model: Any, first: int, row_length: int) -> bool:
    register_attention()
    try:
        assert_packing_safe(_Switching(model), position_ids_start=first, row_length=row_length)
    except (AssertionError, AttributeError) as error:
        assert_packing_safe(model, position_ids_start=first, row_length=row_length)
        warnings.warn(
            f"{OP}: {type(model).__name__} keeps its own attention, which is right, but slow on long rows. Pass "
            f'keep_attention=True to accept that. With attn_implementation="rfx": {error.__cause__ or error}',
            stacklevel=1,
        )
        return False
    return True


def _loss_and_logits(model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    output = run(model, inputs)
    parts = list(output.values() if isinstance(output, Mapping) else output)
    if parts[0].ndim:
        raise TypeError(
            f"{OP}: {type(model).__name__} gives no loss for its 'labels'. Pass a model with a head that has a result "
            "for each token, such as one of AutoModelForCausalLM."
        )
    return parts[0], next(part for part in parts if part.ndim > 1)


def _shifts_labels(model: Any) -> bool:
    """Such a loss is the same with labels on first tokens only as with none: NaN, 0, or an auxiliary term.

    Any other loss grows with these labels, since no model is sure of two classes at once.
    """
    ids = torch.tensor([plain_tokens(text_config(model))[:2]] * 2, device="cpu")
    labels = ids.new_tensor([[0, NO_LABEL], [1, NO_LABEL]])
    loss, _ = _loss_and_logits(model, {"input_ids": ids, "labels": labels})
    if loss.isnan():
        return True
    without, _ = _loss_and_logits(model, {"input_ids": ids, "labels": torch.full_like(labels, NO_LABEL)})
    return bool(torch.isclose(loss, without, rtol=1e-3))


def _skips_logits(model: Any, first: int) -> bool:
    ids = (plain_tokens(text_config(model)) * 4)[:4]
    batch = collate_rows(
        [{"input_ids": ids, "completion_mask": mask} for mask in ([0, 0, 1, 1], [0, 1, 0, 1])], length=4
    )
    inputs = transformers_inputs(batch, position_ids_start=first)
    expected, everywhere = _loss_and_logits(model, inputs)
    try:
        loss, logits = _loss_and_logits(model, only_labelled(inputs))
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False
    close = torch.isclose(loss, expected, rtol=max(torch.finfo(logits.dtype).eps, 1e-4))
    return bool(close) and logits.numel() < everywhere.numel()
