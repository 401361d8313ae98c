"""PackedTrainer against the stock Trainer and against each sample alone. Under torchrun, it runs `ON_ANY_RANKS`."""

import gc
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from rfx_torch import PackedTrainer
from tests.rfx_torch.tiny_models import tiny

ROW = 24


class Packed(PackedTrainer, Trainer):
    pass


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Gradients(TrainerCallback):
    def __init__(self):
        self.found = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.found.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))


def llama(**config):
    return tiny("llama", config={"initializer_range": 0.3, "num_hidden_layers": 1, **config})


def samples_of(count, longest=ROW // 2):
    """With a prompt that has no labels. The first token of sample n is n + 4."""
    generator, samples = random.Random(count), []
    for index in range(count):
        ids = [index + 4, *generator.choices(range(4, 64), k=generator.randint(1, longest - 1))]
        prompt = generator.randint(1, len(ids) - 1)
        samples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return samples


def with_masks(samples):
    return [
        {"input_ids": each["input_ids"], "completion_mask": [int(label != -100) for label in each["labels"]]}
        for each in samples
    ]


def without_labels(samples):
    return [{**each, "labels": [-100] * len(each["labels"])} for each in samples]


def pad(samples):
    width, fills = (
        max(len(each["input_ids"]) for each in samples),
        {"input_ids": 1, "labels": -100, "attention_mask": 0},
    )
    samples = [{**each, "attention_mask": [1] * len(each["input_ids"])} for each in samples]
    return {
        key: torch.tensor([each[key] + [fill] * (width - len(each[key])) for each in samples])
        for key, fill in fills.items()
    }


def make(folder, model=None, cls=Packed, settings=(), **options):
    defaults = {
        **{"use_cpu": True, "ddp_backend": "gloo" if "RANK" in os.environ else None, "dataloader_pin_memory": False},
        **{"ddp_find_unused_parameters": False, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1},
        **{"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "lr_scheduler_type": "constant"},
        **{"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 1},
        "logging_nan_inf_filter": False,
    }
    own = {"row_length": ROW} if issubclass(cls, PackedTrainer) else {"data_collator": pad}
    model = llama() if model is None and "model_init" not in options else model
    trainer = cls(model, TrainingArguments(str(folder), **defaults | dict(settings)), **own | options)
    trainer.remove_callback(PrinterCallback)
    return trainer


def updates(trainer, **options):
    """The loss and the gradient of each."""
    trainer.add_callback(gradients := Gradients())
    trainer.train(**options)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert gradients.found
    return losses[-len(gradients.found) :], gradients.found


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def stock_and_packed(folder, make_model=llama, samples=None, convert=list, settings=(), cls=Packed, **options):
    """Two rows of two samples in order are the Trainer's batch of four."""
    samples = samples or samples_of(24)
    settings = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 2, **dict(settings)}
    stock = make(
        folder, make_model(), Trainer, settings | {"per_device_train_batch_size": 4}, train_dataset=samples, **options
    )
    expected = updates(stock)
    packed = make(folder, make_model(), cls, settings, train_dataset=convert(samples), max_seqs=2, **options)
    assert_same(updates(packed), expected)
    return packed


@torch.no_grad()
def alone(model, samples):
    """The logits of each sample, and the mean loss of all their labels."""
    logits = [model.eval()(torch.tensor([each["input_ids"]])).logits[0] for each in samples]
    targets = torch.tensor([label for each in samples for label in each["labels"][1:]])
    return logits, torch.nn.functional.cross_entropy(torch.cat([each[:-1] for each in logits]), targets).item()


def updates_equal_the_stock_trainers(folder):
    stock_and_packed(folder)
    stock_and_packed(folder, convert=with_masks, settings={"average_tokens_across_devices": False})


def a_shuffled_epoch_has_each_label_once(folder):
    samples, settings = samples_of(24), {"gradient_accumulation_steps": 99, "num_train_epochs": 2}
    expected = updates(make(folder, None, Trainer, settings, train_dataset=samples))
    assert_same(updates(make(folder, settings=settings, train_dataset=with_masks(samples))), expected)


def batches_and_ranks_without_labels_add_nothing(folder):
    samples = samples_of(5)
    settings = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    dataset = [*without_labels(samples[:4]), samples[4]]  # on two ranks, one has no sample in the last step
    losses, gradients = updates(make(folder, settings=settings, train_dataset=dataset, max_seqs=1))
    assert not any(losses[:-1]) and not any(gradient.any() for gradient in gradients[:-1])
    model = llama()
    loss = model(**pad(samples[4:])).loss
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
    assert_same((losses[-1], gradients[-1]), (loss.item(), expected))


def a_resumed_run_takes_the_same_updates(folder):
    for name, dataset in (("list", samples_of(36)), ("stream", Stream(samples_of(22)))):
        settings = {"max_steps": 8, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}
        saving = settings | {"save_strategy": "steps", "save_steps": 1}
        first = make(folder / name, llama(attention_dropout=0.2), settings=saving, train_dataset=dataset)
        losses, gradients = updates(first)
        assert len(losses) == 8
        first.accelerator.wait_for_everyone()
        for step in (6, 7):
            trainer = make(folder / name, llama(attention_dropout=0.2), settings=settings, train_dataset=dataset)
            found = updates(trainer, resume_from_checkpoint=str(folder / name / f"checkpoint-{step}"))
            assert_same(found, (losses[step:], gradients[step:]))


def predictions_are_each_samples_in_order(folder):
    trainer = make(folder)
    for count in (1, 11, 17):
        samples = samples_of(count)
        samples[0]["labels"] = samples[0]["input_ids"]
        samples[1:7] = without_labels(samples[1:7])
        logits, loss = alone(trainer.model, samples)
        result = trainer.predict(samples)
        expected = torch.nn.utils.rnn.pad_sequence(logits, batch_first=True, padding_value=-100)
        assert_same(torch.from_numpy(result.predictions), expected)
        assert result.label_ids.tolist() == pad(samples)["labels"].tolist()
        found = result.metrics["test_loss"], trainer.evaluate(Stream(with_masks(samples)))["eval_loss"]
        assert found == pytest.approx((loss, loss), rel=1e-5)


def metrics_get_each_sample_once_also_batch_by_batch(folder):
    samples, calls = samples_of(17), []

    def metrics(given, compute_result=True):
        calls.append((compute_result, np.asarray(given.predictions), np.asarray(given.label_ids)))
        return {"calls": len(calls)}

    for settings in ({"eval_accumulation_steps": 2}, {"batch_eval_metrics": True}):
        calls.clear()
        options = {"compute_metrics": metrics, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(2)}
        trainer = make(folder, settings=settings, eval_dataset=samples, **options)
        assert trainer.evaluate()["eval_calls"] == len(calls)
        assert [last for last, *_ in calls] == [False] * (len(calls) - 1) + [True]
        assert (len(calls) > 1) == ("batch_eval_metrics" in settings)
        rows = [pair for _, predictions, labels in calls for pair in zip(predictions, labels, strict=True)]
        for (best, labels), logits, sample in zip(rows, alone(trainer.model, samples)[0], samples, strict=True):
            assert best.tolist() == logits.argmax(1).tolist() + [-100] * (len(best) - len(logits))
            assert labels[: len(logits)].tolist() == sample["labels"]


def evaluation_within_training_and_the_count_of_tokens_are_exact(folder):
    samples, held = samples_of(24), {"a": samples_of(9), "b": samples_of(3)}
    settings = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.0}
    settings["include_num_input_tokens_seen"] = "non_padding"
    trainer = make(folder, settings=settings, train_dataset=samples, eval_dataset=held)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == sum(len(each["input_ids"]) for each in samples)
    for name, dataset in held.items():
        found = [entry[key] for entry in trainer.state.log_history if (key := f"eval_{name}_loss") in entry]
        assert found == pytest.approx([alone(trainer.model, dataset)[1]] * (trainer.state.global_step + 1), rel=1e-5)


ON_ANY_RANKS = [
    updates_equal_the_stock_trainers,
    a_shuffled_epoch_has_each_label_once,
    batches_and_ranks_without_labels_add_nothing,
    a_resumed_run_takes_the_same_updates,
    predictions_are_each_samples_in_order,
    metrics_get_each_sample_once_also_batch_by_batch,
    evaluation_within_training_and_the_count_of_tokens_are_exact,
]

if __name__ == "__main__":
    gc.freeze()  # each run of a Trainer collects garbage, and would walk all that was imported
    for check in ON_ANY_RANKS:
        check(Path(sys.argv[1]) / check.__name__)
        print(f"passed on {torch.distributed.get_world_size()} ranks: {check.__name__}\n", end="", flush=True)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
