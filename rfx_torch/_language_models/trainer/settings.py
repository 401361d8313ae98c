"""What of a Trainer's set-up cannot take effect on packed rows, and is refused."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

OP = "PackedTrainer"
#: The methods in which the mixin does not call those of its base classes.
_REPLACED = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "prediction_step")


def stock_trainer(cls: type, mixin: type) -> Any:
    """The Trainer of transformers among the bases of `cls`, which is known by its name so that nothing imports it."""
    bases = cls.__mro__
    stock = next(
        (base for base in bases if (base.__module__, base.__name__) == ("transformers.trainer", "Trainer")), None
    )
    if stock is None:
        return None
    if bases.index(stock) < bases.index(mixin):
        raise TypeError(f"{OP}: it has no effect behind the Trainer. Write class {cls.__name__}({OP}, Trainer).")
    for base in bases[bases.index(mixin) + 1 : bases.index(stock)]:
        if own := [name for name in _REPLACED if name in vars(base)]:
            raise TypeError(
                f"{OP}: it would bypass {base.__name__}.{own[0]}, which is not made for packed rows. "
                f"Write class {cls.__name__}({OP}, Trainer), and put methods of your own into that class."
            )
    return stock


@contextmanager
def in_own_name(where: str = "") -> Iterator[None]:
    """For errors of the parts of rfx that PackedTrainer calls, and its user has not."""
    try:
        yield
    except (TypeError, ValueError) as error:
        caller, _, message = str(error).partition(": ")
        if caller in ("RowPacker", "collate", "collate_rows", "transformers_inputs"):
            error.args = (f"{OP}: {where}{message}",)
        raise


def no_collator() -> ValueError:
    return ValueError(
        f"{OP}: it lays the samples into rows itself, so a data_collator would have no effect. Leave it out, and give "
        "the samples their 'labels' or a 'completion_mask' in the dataset."
    )


def check_settings(trainer: Any) -> None:
    if problems := list(_problems(trainer, trainer.args)):
        raise ValueError(f"{OP}: " + " Also, ".join(problems))


def _problems(trainer: Any, args: Any) -> Iterator[str]:
    if args.train_sampling_strategy not in ("random", "sequential"):
        yield (
            f"train_sampling_strategy={args.train_sampling_strategy!r} is a way to save padding, and packed rows have "
            "next to none. Use 'random' or 'sequential'."
        )
    if args.dataloader_drop_last:
        yield "dataloader_drop_last=True would lose samples, and all ranks take the same steps anyway. Leave it out."
    for name in ("dispatch_batches", "split_batches"):
        if getattr(args.accelerator_config, name):
            yield f"{name}=True would cut packed batches apart. Leave it out: each rank makes its own batches."
    if args.label_names not in (None, ["labels"]):
        yield f"label_names={args.label_names} names other keys than 'labels', the only one it packs. Leave it out."
    if "loss" in args.include_for_metrics:
        yield (
            "include_for_metrics names 'loss', but the model gives one loss for a whole batch. Leave it out, and "
            "compute each sample's in preprocess_logits_for_metrics."
        )
    if args.neftune_noise_alpha is not None:
        yield (
            "neftune_noise_alpha scales its noise by the length of a row, so packed samples would get far less of it. "
            "Leave it out."
        )
    if args.n_gpu > 1:
        yield (
            f"this process sees {args.n_gpu} GPUs, and DataParallel would cut the offsets of the sequences apart. "
            "Start one process for each GPU with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
        )
    if max(trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size()) > 1:
        yield (
            "it gives each rank batches of its own, which tensor, context and sequence parallelism do not allow. "
            "Use data parallelism alone."
        )


def check_balancing_loss(config: Any, rows: int) -> None:
    """A batch of one row is cut to its tokens. In one of several, the shorter rows have tails."""
    if rows > 1 and getattr(config, "output_router_logits", False):
        raise ValueError(
            f"{OP}: with output_router_logits=True, the balancing loss would count the unused ends of the rows as "
            "tokens. Set per_device_train_batch_size and per_device_eval_batch_size to 1, and raise row_length."
        )
