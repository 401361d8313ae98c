"""A check that a model of Hugging Face's transformers keeps packed sequences apart."""

from __future__ import annotations

import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rfx.data import collate_rows

from .inputs import transformers_inputs

_OP = "assert_packing_safe"
#: The sequences that are looked at are the short ones, each between two long ones. The second row has a tail.
_ROWS = ((6, 2, 5, 3, 6), (5, 4, 6))
_PADDED = "Train this model on padded batches; rfx.data's LaplaceOrdering keeps their padding low."

Rows = Sequence[Sequence[list[int]]]


def assert_packing_safe(model: Any, *, position_ids_start: int | None = None) -> None:
    """Raise an AssertionError unless ``model(**transformers_inputs(batch))`` gives what each sequence gives alone.

    It runs a few dozen tokens, in one row and in two. No result may change with the neighbours in its row, and each
    must equal that of the sequence alone, up to rounding. Check the model as you will train it: the answer depends on
    its attention implementation, its device and the version of transformers. The model is left as it was.

    Pass the ``position_ids_start`` that you give to :func:`transformers_inputs`. Without it, a model that needs another
    than 0 passes with a warning that names the value.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise TypeError(
            f"{_OP}: expected a model of transformers, which has a .config, got {type(model).__name__}. "
            "Pass the model itself, before a trainer or DistributedDataParallel wraps it."
        )
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            _check(model, position_ids_start)
    finally:
        for module, training in modes.items():
            module.training = training


def _check(model: Any, start: int | None) -> None:
    name, config = type(model).__name__, model.config
    if getattr(config, "is_encoder_decoder", False):
        raise AssertionError(f"{_OP}: {name} has an encoder and a decoder, whose inputs are not packed. {_PADDED}")
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    if not isinstance(getattr(config, "vocab_size", None), int):
        raise TypeError(f"{_OP}: the config of {name} has no vocab_size. Pass a model that takes input_ids.")
    rows, others = _sequences(config)
    alone = torch.cat([_run(model, {"input_ids": torch.tensor([ids])})[0] for row in rows for ids in row[1::2]])
    if not alone.isfinite().all():
        raise ValueError(f"{_OP}: {name} gives NaN or inf for a single sequence. Check its weights and its dtype.")
    eps = _precision(model)

    def difference(a: torch.Tensor, b: torch.Tensor) -> float:
        """Relative to how much positions differ from each other. Logits may share a large offset."""
        return float(((a - b).square().mean() / alone.var(0).mean().clamp(min=1e-30)).sqrt().nan_to_num(torch.inf))

    def matches(start: int) -> bool:
        results = (_packed(model, rows[:count], start) for count in (1, 2))
        return all(difference(result, alone[: len(result)]) <= 3 * eps**0.5 for result in results)

    # Runs of the same shape round in the same way, so this finds a leak that is too small for the comparison below.
    for count in (1, 2):
        leak = difference(_packed(model, rows[:count], start or 0), _packed(model, others[:count], start or 0))
        if leak > min(1000 * eps, 1e-3):
            hint = " A mixture of experts can differ so by rounding alone: check it in float32." * (eps > 1e-6)
            raise AssertionError(
                f"{_OP}: {name} mixes packed sequences: in a batch of {count} row(s), a sequence's result changes by "
                f"{leak:.2%} with its neighbours. {_PADDED}{hint}"
            )
    if matches(start or 0):
        return
    pad = getattr(config, "pad_token_id", None)
    for right in (0, *([pad + 1] if isinstance(pad, int) and 0 <= pad < 4 else [])):
        if right != (start or 0) and matches(right):
            message = f"{_OP}: {name} counts positions from {right}. Pass position_ids_start={right}"
            if start is not None:
                raise AssertionError(f"{message}, and not {start}.")
            warnings.warn(f"{message} to transformers_inputs, or its results will be wrong.", stacklevel=3)
            return
    raise AssertionError(
        f"{_OP}: {name} gives other results for packed sequences than for each alone, although they do not depend on "
        f"their neighbours' tokens. It may ignore position_ids. {_PADDED}"
    )


def _sequences(config: Any) -> tuple[Rows, Rows]:
    """Two sets of rows that differ in every token of the long sequences. Those repeat one token, to leak the most."""
    special = {value for key, value in vars(config).items() if key.endswith("_token_id") and isinstance(value, int)}
    tokens = [token for token in range(min(config.vocab_size, 5000)) if token not in special]
    generator = random.Random(0)
    rows, others = [], []
    for lengths in _ROWS:
        first, second = generator.sample(tokens, 2)
        short = [generator.choices(tokens, k=length) for length in lengths]
        rows.append([ids if index % 2 else [first] * len(ids) for index, ids in enumerate(short)])
        others.append([ids if index % 2 else [second] * len(ids) for index, ids in enumerate(short)])
    return rows, others


def _packed(model: Any, rows: Rows, start: int) -> torch.Tensor:
    """The results for the short sequences, end to end."""
    samples = [{"input_ids": ids, "row_idx": index} for index, row in enumerate(rows) for ids in row]
    batch = collate_rows(samples, length=sum(_ROWS[0]))
    segments = torch.from_numpy(batch["segment_ids"].raw_tensor)
    try:
        result = _run(model, transformers_inputs(batch, position_ids_start=start))
    except TypeError as error:
        raise AssertionError(f"{_OP}: {type(model).__name__} refuses packed inputs: {error}. {_PADDED}") from error
    return result[(segments > 0) & (segments % 2 == 0)]


def _run(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """The logits or the hidden states, on the host."""
    device = next(model.parameters()).device
    output = model(**{key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in inputs.items()})
    result = output if isinstance(output, torch.Tensor) else output[0]
    if result.shape[:2] != inputs["input_ids"].shape:
        raise AssertionError(
            f"{_OP}: {type(model).__name__} gives one result for a whole row, so it mixes packed sequences. "
            "Check and run its base model, and pool each sequence yourself with Packing.reduce."
        )
    return result.cpu().double()


def _precision(model: Any) -> float:
    """The spacing of the floats that the model computes in. Parts of a float64 model compute in float32."""
    kind = next(model.parameters()).device.type
    dtypes = {torch.float32, *(weight.dtype for weight in model.parameters())}
    if torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    if kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # which has as many digits
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype in (torch.float32, torch.float16, torch.bfloat16))
