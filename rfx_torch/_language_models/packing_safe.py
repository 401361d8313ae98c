"""A check that a model of Hugging Face's transformers keeps packed sequences apart."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from rfx._frameworks import check_int
from rfx.data import collate_rows

from .inputs import transformers_inputs

_OP = "assert_packing_safe"
#: The sequences that are looked at are the short ones, each between two long ones. The second row has a tail.
_ROWS = ((6, 2, 5, 3, 6), (5, 4, 6))
_LONG_ROW = 128
_END = 4  # so many of a sequence's last positions are looked at in a full row
_PADDED = "Train this model on padded batches; rfx.data's LaplaceOrdering keeps their padding low."

Rows = Sequence[Sequence[list[int]]]


def assert_packing_safe(model: Any, *, position_ids_start: int | None = 0, row_length: int | None = None) -> None:
    """Check that a model of transformers, given `transformers_inputs`, computes each sequence as it would alone.

    It runs a few dozen tokens in one row and in two, and then two full rows of `row_length`, by default of up to 128.
    It raises an AssertionError if a sequence's result changes with its neighbours, or differs from that of the sequence
    alone by more than rounding. The model gets no images, and is left as it was.

    The answer depends on the attention implementation, the device and the version of transformers, so check the model
    as you will train it. Pass the `position_ids_start` that you give to `transformers_inputs`. If the model needs
    another, the error names it. For batches from `collate`, `row_length` is the most tokens that a batch can have.

    | Model, with its own attention | With transformers 5.27, on a CPU |
    |---|---|
    | Llama, Qwen3, Mixtral, GPT-2, BERT | pass |
    | XLM-R, and RoBERTa's other kin | pass with `position_ids_start=model.config.pad_token_id + 1` |
    | Llama 4 | passes with a `row_length` below its `floor_scale` |
    | Phi-3, and others with longrope | pass with a `row_length` of up to `original_max_position_embeddings` |
    | models with dynamic rope | pass with a `row_length` of up to `max_position_embeddings` |
    | DistilBERT, ModernBERT, MPNet, DeBERTa-v2, ALBERT, BLOOM, Mamba | mix the sequences |
    | a head with one result for each row, or an encoder with a decoder | are refused |

    In 16-bit floats a mixture of experts may fail by rounding alone, so check it in float32. Its router's balancing
    loss, if you turn that on, counts the unused end of a row as tokens. A batch from `collate` has no such end.

    >>> import rfx_torch
    >>> from transformers import AutoConfig, AutoModel
    >>> config = AutoConfig.for_model("gpt2", vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    >>> rfx_torch.assert_packing_safe(AutoModel.from_config(config))
    """
    start = check_int(_OP, "position_ids_start", position_ids_start or 0, 0)
    row_length = None if row_length is None else check_int(_OP, "row_length", row_length)
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise TypeError(
            f"{_OP}: expected a model of transformers, which has a .config, got {type(model).__name__}. "
            "Pass the model itself, before a trainer or DistributedDataParallel wraps it."
        )
    with evaluating(model):
        _check(model, start, row_length)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def text_config(model: Any) -> Any:
    return model.config.get_text_config() if hasattr(model.config, "get_text_config") else model.config


def run(model: Any, inputs: Mapping[str, Any]) -> Any:
    device = next(model.parameters()).device
    return model(**{key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in inputs.items()})


def _check(model: Any, start: int, row_length: int | None) -> None:
    name, config = type(model).__name__, model.config
    if getattr(config, "is_encoder_decoder", False):
        raise AssertionError(f"{_OP}: {name} has an encoder and a decoder, whose inputs are not packed. {_PADDED}")
    config = text_config(model)
    if not isinstance(getattr(config, "vocab_size", None), int):
        raise TypeError(f"{_OP}: the config of {name} has no vocab_size. Pass a model that takes input_ids.")
    _check_limits(name, config, start, row_length)
    rows, others = _sequences(config)
    watched = [ids for row in rows for ids in row[1::2]]
    alone = torch.cat([_alone(model, ids).cpu().double() for ids in watched])
    if not alone.isfinite().all():
        raise ValueError(f"{_OP}: {name} gives NaN or inf for a single sequence. Check its weights and its dtype.")
    eps = _precision(model)

    def difference(a: torch.Tensor, b: torch.Tensor) -> float:
        """Relative to how much positions differ from each other. Logits may share a large offset."""
        return float(((a - b).square().mean() / alone.var(0).mean().clamp(min=1e-30)).sqrt().nan_to_num(torch.inf))

    def close(result: torch.Tensor, expected: torch.Tensor) -> bool:
        return difference(result, expected[: len(result)]) <= 3 * eps**0.5

    def matches(start: int) -> bool:
        return all(close(_short_ones(model, rows[:count], start), alone) for count in (1, 2))

    # Runs of the same shape round in the same way, so this finds a leak that is too small for the comparison below.
    for count in (1, 2):
        leak = difference(_short_ones(model, rows[:count], start), _short_ones(model, others[:count], start))
        if leak > min(1000 * eps, 1e-3):
            hint = " A mixture of experts can differ so by rounding alone: check it in float32." * (eps > 1e-6)
            raise AssertionError(
                f"{_OP}: {name} mixes packed sequences: in a batch of {count} row(s), a sequence's result changes by "
                f"{leak:.2%} with its neighbours. {_PADDED}{hint}"
            )
    if not matches(start):
        pad = getattr(config, "pad_token_id", None)
        for right in (0, *([pad + 1] if isinstance(pad, int) and 0 <= pad < 4 else [])):
            if right != start and matches(right):
                raise AssertionError(
                    f"{_OP}: {name} counts positions from {right}. Pass position_ids_start={right}, and not {start}, "
                    "here and to transformers_inputs."
                )
        raise AssertionError(
            f"{_OP}: {name} gives other results for packed sequences than for each alone, although they do not depend "
            f"on their neighbours' tokens. It may ignore position_ids. {_PADDED}"
        )

    length = row_length or min(_LONG_ROW, _longest(config, start))
    if length >= sum(_ROWS[0]) and not close(*_in_a_full_row(model, config, start, length)):
        raise AssertionError(
            f"{_OP}: {name} gives another result for a sequence at the end of a row of {length}, or beside a long "
            "sequence, than for it alone. Use shorter rows, and pass their length as row_length."
        )


def _check_limits(name: str, config: Any, start: int, row_length: int | None) -> None:
    """Such limits lie at thousands of tokens, and what changes there can be too small to tell from rounding."""
    setting, limit = min(_limits(config, start), key=lambda each: each[1], default=("", None))
    if limit is not None and (row_length is None or row_length > limit):
        raise AssertionError(
            f"{_OP}: in rows of more than {limit} tokens, {name} gives a sequence another result than alone, because "
            f"of its {setting}. Keep the rows within that, and pass their length as row_length."
        )


def _limits(config: Any, start: int) -> Iterator[tuple[str, int]]:
    """Settings that go by the place in the row or by the batch's longest sequence, and the longest row that is safe."""
    if getattr(config, "attn_temperature_tuning", False):
        yield "floor_scale", config.floor_scale - 1
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for rope in (given, *(each for each in given.values() if isinstance(each, dict))):  # one, or one by kind of layer
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "longrope":
            first = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
            yield "longrope", first - start
        if kind == "dynamic":
            yield "dynamic rope", config.max_position_embeddings - start


def _longest(config: Any, start: int) -> int:
    """The longest sequence that the model has positions for. Some configs have -1 for no limit."""
    count = getattr(config, "max_position_embeddings", None) or 0
    return count - start if count > start else sys.maxsize


def plain_tokens(config: Any) -> list[int]:
    special = {value for key, value in vars(config).items() if key.endswith("_token_id") and isinstance(value, int)}
    return [token for token in range(min(config.vocab_size, 5000)) if token not in special]


def _sequences(config: Any) -> tuple[Rows, Rows]:
    """Two sets of rows that differ in every token of the long sequences. Those repeat one token, to leak the most."""
    tokens, generator = plain_tokens(config), random.Random(0)
    rows, others = [], []
    for lengths in _ROWS:
        first, second = generator.sample(tokens, 2)
        short = [generator.choices(tokens, k=length) for length in lengths]
        rows.append([ids if index % 2 else [first] * len(ids) for index, ids in enumerate(short)])
        others.append([ids if index % 2 else [second] * len(ids) for index, ids in enumerate(short)])
    return rows, others


def _short_ones(model: Any, rows: Rows, start: int) -> torch.Tensor:
    """The results for the short sequences, end to end."""
    result, segments = _packed(model, rows, start, sum(_ROWS[0]))
    return result[(segments > 0) & (segments % 2 == 0)].cpu().double()


def _in_a_full_row(model: Any, config: Any, start: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The results at the ends of a full row's last two sequences, a long and a short one, and those of each alone.

    The other row has the longest sequence that the model takes.
    """
    longest = min(length, _longest(config, start))
    ids = random.Random(0).choices(plain_tokens(config), k=longest)
    watched = [ids[: min(longest, length - 2 * _END)], ids[-_END:]]
    count, rest = divmod(length - sum(map(len, watched)), longest)
    before = [ids[::-1]] * count + [ids[:rest]]
    result, _ = _packed(model, [[*before, *watched], [ids]], start, length)
    packed = result[0, -2 * _END :].cpu().double()
    del result  # a row of logits can take gigabytes
    return packed, torch.cat([_alone(model, each)[-_END:].cpu().double() for each in watched])


def _alone(model: Any, ids: list[int]) -> torch.Tensor:
    return _result(model, {"input_ids": torch.tensor([ids], device="cpu")})[0]


def _packed(model: Any, rows: Rows, start: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's result, and the segment ids."""
    samples = [{"input_ids": ids, "row_idx": index} for index, row in enumerate(rows) for ids in row]
    batch = collate_rows(samples, length=length)
    try:
        result = _result(model, transformers_inputs(batch, position_ids_start=start))
    except (TypeError, ValueError) as error:
        raise AssertionError(f"{_OP}: {type(model).__name__} refuses packed inputs: {error}. {_PADDED}") from error
    return result, torch.from_numpy(batch["segment_ids"].raw_tensor)


def _result(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """The logits or the hidden states. A loss may come before them, such as that of a mixture of experts' router."""
    output = run(model, inputs)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    result = next((part for part in parts if isinstance(part, torch.Tensor) and part.ndim > 1), None)
    if result is None or result.shape[:2] != inputs["input_ids"].shape:
        raise AssertionError(
            f"{_OP}: {type(model).__name__} gives one result for a whole row, so it mixes packed sequences. "
            "Check and run its base model, and pool each sequence yourself with Packing.reduce."
        )
    return result


def _precision(model: Any) -> float:
    """The spacing of the floats that the model computes in. Parts of a float64 model compute in float32."""
    kind = next(model.parameters()).device.type
    dtypes = {torch.float32, *(weight.dtype for weight in model.parameters())}
    if torch.is_autocast_enabled(kind):
        dtypes.add(torch.get_autocast_dtype(kind))
    if kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # which has as many digits
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype in (torch.float32, torch.float16, torch.bfloat16))
