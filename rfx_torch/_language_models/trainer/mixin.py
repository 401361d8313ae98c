"""PackedTrainer: the methods of the Trainer that differ on packed rows."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from rfx._frameworks import check_int

from ..inputs import NO_LABEL
from ..packing_safe import text_config
from .collating import ROWS, USED, Collator, each_alone, predictions_in
from .loading import Layout, Replaying, loader_of, seed_in
from .probing import Traits, attending, only_labelled, traits_of
from .reading import is_stream
from .samples import Rules
from .settings import OP, check_balancing_loss, check_settings, no_collator, stock_trainer

_Trainer: Any = object  # the real one comes with the user's class


class PackedTrainer(_Trainer):
    """A mixin with which the Trainer of transformers trains and evaluates on packed rows, after checking the model.

    Write `class T(PackedTrainer, Trainer)`. `T` takes the Trainer's arguments, and these:

    - `row_length`: the most tokens in a row. `per_device_train_batch_size` and `per_device_eval_batch_size` count rows,
      not samples, and both are 8 unless you set them.
    - `overlong`: what becomes of a longer sample: `"error"`, `"truncate"`, `"split"` or `"drop"`.
    - `max_seqs`: the most samples in a row.
    - `ignore`: keys of the samples to leave out.
    - `keep_attention`: True leaves a model with sdpa on it, which is slower on long rows.

    **Samples** are dicts with `input_ids`, without padding. They may have `labels` (not shifted, and -100 where there
    is nothing to learn), a `completion_mask`, and all else that `transformers_inputs` reads, whatever
    `remove_unused_columns` says. Without labels or a mask, a causal model learns every token. Texts are left out, and
    so are single numbers unless `remove_unused_columns=False`. Any other array, and any other key that the model's
    `forward` names, is an error unless it is in `ignore`.

    All samples of a dataset have the same of these keys, and none is longer than the model's table of positions, if it
    has one, as GPT-2 and BERT do.

    A dataset with an index is read and checked before the first step, and shuffled in each epoch by `data_seed` or
    `seed`. Its samples must keep their lengths from read to read, so give random crops as a stream. It is an error if
    it has no label to train on, also if `overlong` cuts off all that it has. A stream's samples are checked as they
    come. It needs `max_steps`, and at most one worker. Every rank reads all of it, so do not split it by rank, and seed
    its order. Resuming reads it again up to where it stood. A stream to evaluate is read into memory.

    **The model** needs a loss over tokens, as a causal or masked language model or a token classifier has. The
    constructor raises the AssertionError of `assert_packing_safe` if it mixes packed sequences; that check costs about
    as much as a step on two rows. RoBERTa's first position is found by the check. During a step, and only then, the
    attention of `register_attention` stands in for sdpa, if the check shows that they agree. So the model and its
    checkpoints stay as they would be without rfx. Any other attention implementation is kept.

    **The loss** is the mean over the labels of a whole update, on all ranks. Labels at the start of a sequence do not
    count for a causal model, and a batch without labels adds zero. Where the model takes `logits_to_keep`, its head
    runs only at positions with a label. Label smoothing, a `compute_loss_func` and a `compute_loss` of your own get all
    logits, as `[rows, width, classes]`. The last two must divide by `num_items_in_batch` as with the Trainer, and a
    loss for each sample has to find the samples in the rows. A batch is cut to its fullest row, so widths vary.

    The stock Trainer's loss can differ from that mean. For GPT-2 it also counts each sample's first label, and for
    models that do not divide by `num_items_in_batch`, such as BERT, it does not weigh accumulated batches by labels.

    **Evaluation** gives `eval_loss` as the mean over all labels. `predict` and `compute_metrics` get
    `[samples, longest, ...]`, padded on the right with -100: each sample once, in the dataset's order, on any number of
    ranks. That holds whatever `dataloader_in_order` says, and an overlong sample can only be truncated for them.
    `preprocess_logits_for_metrics` gets one sample at a time, as `[1, length, ...]` without padding. Its results are
    padded with -100 in their second axis, for which bools and unsigned integers become int64. On a rank that has run
    out of samples, it gets an empty batch.

    **A ValueError** names each setting that cannot take effect: a `data_collator`, `dataloader_drop_last`, a
    `train_sampling_strategy` that goes by length, `neftune_noise_alpha`, other `label_names`, `"loss"` in
    `include_for_metrics`, `dispatch_batches`, `split_batches`, several GPUs in one process, tensor, context or sequence
    parallelism, and a router's balancing loss with several rows in a batch. A base class with its own loaders or
    `prediction_step`, such as Seq2SeqTrainer, is a TypeError. FSDP and DeepSpeed are not tested.

    The Trainer estimates `eval_steps_per_second`, and with `max_steps` also `train_samples_per_second`, as if a row
    were a sample. `include_num_input_tokens_seen="non_padding"` counts the samples' tokens exactly.

    >>> import tempfile, rfx_torch
    >>> from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
    >>> class Packed(rfx_torch.PackedTrainer, Trainer): ...
    >>> config = AutoConfig.for_model("gpt2", vocab_size=16, n_embd=8, n_layer=1, n_head=2)
    >>> samples = [{"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]}, {"input_ids": [8], "completion_mask": [0]}]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     args = TrainingArguments(folder, use_cpu=True, disable_tqdm=True)
    ...     result = Packed(AutoModelForCausalLM.from_config(config), args, row_length=8).predict(samples)
    >>> result.predictions.shape, result.label_ids.tolist()
    ((2, 3, 16), [[-100, 6, 7], [-100, -100, -100]])
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        stock_trainer(cls, PackedTrainer)  # behind the Trainer, this class's __init__ would not run to say so

    def __init__(
        self,
        *arguments: Any,
        row_length: int,
        overlong: str = "error",
        max_seqs: int | None = None,
        ignore: Iterable[str] = (),
        keep_attention: bool = False,
        **options: Any,
    ) -> None:
        stock = stock_trainer(type(self), PackedTrainer)
        if stock is None:
            raise TypeError(f"{OP}: it is a mixin. Write class T({OP}, transformers.Trainer), and make a T.")
        self._layout = Layout(check_int(OP, "row_length", row_length, 2), overlong, max_seqs)
        self._layout.packer([], max_seqs=max_seqs)  # checks the options
        self._ignore = frozenset([ignore] if isinstance(ignore, str) else ignore)
        self._keep_attention = keep_attention
        self._probed: tuple[Any, Traits] | None = None
        self._persistent: dict[tuple[int, bool, bool], tuple[Any, Any]] = {}
        self._sums: list[torch.Tensor] = []
        self._lengths: list[int] = []  # of the samples that were last predicted
        if any(each is not None for each in (*arguments[2:3], options.get("data_collator"))):
            raise no_collator()

        super().__init__(*arguments, **options)
        self._unused_collator = self.data_collator
        self._inherits_loss = super().compute_loss.__func__ is stock.compute_loss
        if self._inherits_loss and type(self).compute_loss is PackedTrainer.compute_loss:
            self.model_accepts_loss_kwargs = True  # then the Trainer counts an update's labels, whatever the model is
        self._collator(rows=1)

    def _traits(self) -> Traits:
        """Of the present model: `model_init` makes a new one for each run."""
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if self._probed is None or self._probed[0] is not model:
            self._probed = model, traits_of(model, self._layout.row_length, self._keep_attention)
        return self._probed[1]

    def _rules(self) -> Rules:
        layout = self._layout
        return Rules(self._traits(), layout.row_length, layout.overlong, self._ignore, self.args.remove_unused_columns)

    def _collator(self, rows: int, needs_labels: bool = True) -> Collator:
        check_settings(self)
        if self.data_collator is not self._unused_collator:
            raise no_collator()
        rules, counts = self._rules(), self.args.include_num_input_tokens_seen == "non_padding"
        check_balancing_loss(text_config(self.model), rows)
        return Collator(rules, needs_labels, marks_tails=counts)

    def get_train_dataloader(self) -> Any:
        """This rank's batches of the `train_dataset`, as the model's keyword arguments."""
        args, dataset, rows = self.args, self.train_dataset, self._train_batch_size
        if dataset is None:
            raise ValueError(f"{OP}: there is nothing to train on. Pass a train_dataset.")
        if args.use_liger_kernel:  # train() has just replaced parts of the model
            self._probed = None
        collate_fn = self._collator(rows).for_training
        batches = self._layout.for_training(dataset, self._rules(), rows, args)
        if args.eval_strategy != "no":
            self._check_evaluation()
        if not is_stream(dataset):
            return self.accelerator.prepare(loader_of(batches, collate_fn, args, in_order=args.dataloader_in_order))
        # Without a generator of its own, each epoch that is skipped would take a number from that of dropout.
        loader = loader_of(batches, collate_fn, args, generator=torch.Generator().manual_seed(seed_in(args)))
        return Replaying(loader, args.gradient_accumulation_steps)

    def _check_evaluation(self) -> None:
        """Before the first step, and not hours later."""
        check_balancing_loss(text_config(self.model), self.args.eval_batch_size)
        for dataset in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
            if not is_stream(dataset):
                self._layout.for_evaluation(dataset, self._rules(), 1, self._has_metrics())

    def _has_metrics(self) -> bool:
        return self.compute_metrics is not None and not self.args.prediction_loss_only

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader without the batches that are done."""
        if not isinstance(dataloader, Replaying):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.to_skip = num_batches
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """This rank's batches of a dataset, of the `eval_dataset`, or of the entry of it that a string names."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise ValueError(f"{OP}: there is nothing to evaluate. Pass an eval_dataset.")
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return self._in_order(dataset, predicts=self._has_metrics(), needs_labels=True)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """This rank's batches for `predict`. The samples need no labels."""
        return self._in_order(test_dataset, predicts=not self.args.prediction_loss_only, needs_labels=False)

    def _in_order(self, dataset: Any, *, predicts: bool, needs_labels: bool) -> Any:
        rows, key = self.args.eval_batch_size, (id(dataset), predicts, needs_labels)
        collate_fn = self._collator(rows, needs_labels).for_evaluation
        if key in self._persistent:
            return self._persistent[key][1]
        batches = self._layout.for_evaluation(dataset, self._rules(), rows, predicts)
        loader = self.accelerator.prepare(loader_of(batches, collate_fn, self.args))
        if self.args.dataloader_persistent_workers:  # accelerate keeps each loader, so new ones would pile up workers
            self._persistent[key] = dataset, loader
        return loader

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        """Forward and backward on one batch of rows."""
        inputs = {key: value for key, value in inputs.items() if key != USED}
        if num_items_in_batch is not None:
            num_items_in_batch = torch.as_tensor(num_items_in_batch).clamp(min=1)
        with attending(self.model, self._traits().switches_attention):  # backward too: it may run the layers again
            return super().training_step(model, inputs, num_items_in_batch)

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        super()._track_num_input_tokens({**inputs, "attention_mask": inputs[USED]} if USED in inputs else inputs)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This batch's part of the mean over `num_items_in_batch` labels, or without that number its own mean."""
        if "labels" not in inputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        count = self._count(inputs["labels"])
        # A mean of nothing is NaN, and a rank must not skip a backward pass. So one label stands in, with no weight.
        has_labels, labels = count > 0, inputs["labels"].clone()
        labels[-1, -1] = torch.where(has_labels, labels[-1, -1], 0)
        inputs, weight = {**inputs, "labels": labels}, has_labels
        if not self._inherits_loss or self.compute_loss_func is not None:
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        else:
            if self._traits().skips_logits and not return_outputs and self.label_smoother is None:
                inputs = only_labelled(inputs)
            # Every model can give its mean, while many take num_items_in_batch and do nothing with it.
            result = super().compute_loss(model, inputs, return_outputs, None)
            if num_items_in_batch is not None:
                weight = count * self._averaged_ranks() / num_items_in_batch
        return (result[0] * weight, result[1]) if return_outputs else result * weight

    def _count(self, labels: torch.Tensor) -> torch.Tensor:
        return (labels[:, int(self._traits().causal) :] != NO_LABEL).sum()

    def _averaged_ranks(self) -> int:
        """Over how many ranks the Trainer counts labels. Their gradients are averaged, which a loss has to undo."""
        return self.args.world_size if self.args.average_tokens_across_devices else 1

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """The mean loss of a batch from `get_eval_dataloader`, and the predictions and labels of its samples."""
        if ROWS not in inputs:
            raise ValueError(f"{OP}: it evaluates only batches of its own loaders. Pass the dataset to evaluate().")
        rows, loss, switches = self._prepare_inputs(inputs[ROWS]), None, self._traits().switches_attention
        with torch.no_grad(), self.compute_loss_context_manager(), attending(self.model, switches):
            if "labels" in rows:
                count = self._count(rows["labels"])
                total = count.clamp(min=1) * self._averaged_ranks()
                result = self.compute_loss(model, rows, not prediction_loss_only, num_items_in_batch=total)
                loss, outputs = (result, None) if prediction_loss_only else result
                loss = torch.where(count > 0, loss.float(), 0)
                self._sums.append(torch.stack([loss * count, count]))
            else:
                outputs = model(**rows)
        if prediction_loss_only:
            return loss, None, None
        if ignore_keys is None:
            ignore_keys = getattr(self.model.config, "keys_to_ignore_at_inference", [])
        self._lengths = inputs["attention_mask"].sum(1).tolist()
        return loss, predictions_in(outputs, ignore_keys, inputs[USED], inputs["attention_mask"]), inputs.get("labels")

    def _preprocessed(self, preprocess: Any, logits: Any, labels: Any) -> Any:
        results = each_alone(preprocess, logits, labels, self._lengths)
        return self.accelerator.pad_across_processes(results, dim=1, pad_index=NO_LABEL)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The Trainer's loop, with the mean over labels in place of its mean over batches."""
        self._sums = []
        preprocess: Any = self.preprocess_logits_for_metrics
        if preprocess is not None:
            self.preprocess_logits_for_metrics: Any = partial(self._preprocessed, preprocess)
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self.preprocess_logits_for_metrics = preprocess
        if self._sums:
            loss, count = self.accelerator.gather(torch.stack(self._sums)).cpu().double().sum(0).tolist()
            if not count:
                warnings.warn(f"{OP}: no token has a label, so {metric_key_prefix}_loss is 0.", stacklevel=1)
            output.metrics[f"{metric_key_prefix}_loss"] = loss / max(count, 1)
        return output
