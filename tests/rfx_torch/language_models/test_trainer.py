import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from transformers import AutoModelForMaskedLM, AutoModelForTokenClassification, Seq2SeqTrainer, Trainer

from rfx_torch import PackedTrainer
from tests.rfx_torch.language_models.training import (
    ON_ANY_RANKS,
    ROW,
    Packed,
    Stream,
    alone,
    assert_same,
    llama,
    make,
    pad,
    samples_of,
    stock_and_packed,
    updates,
    with_masks,
    without_labels,
)
from tests.rfx_torch.tiny_models import tiny

pytestmark = pytest.mark.slow
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Each run of a Trainer collects garbage, and would spend half of its time on all that was imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def rows_in(trainer):
    return [batch["input_ids"].tolist() for batch in trainer.get_train_dataloader()]


@pytest.mark.parametrize("check", ON_ANY_RANKS)
def test_on_one_rank(check, tmp_path):
    check(tmp_path)


def test_on_two_ranks(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    script = "--local-addr 127.0.0.1 -m tests.rfx_torch.language_models.training"
    command = [sys.executable, *TORCHRUN.split(), *script.split(), tmp_path]
    options = {"cwd": Path(__file__).parents[3], "env": env | {"CUDA_VISIBLE_DEVICES": ""}, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as run:
        try:
            log, _ = run.communicate(timeout=300)
        finally:
            run.terminate()  # torchrun passes this on to its ranks
    assert run.returncode == 0 and log.count("passed on 2 ranks") == 2 * len(ON_ANY_RANKS), log


def squared_loss(outputs, labels, num_items_in_batch):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.square().sum() / num_items_in_batch / 10


@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"label_smoothing_factor": 0.2}},
        {"settings": {"activation_checkpointing": True}},
        {"settings": {"dataloader_num_workers": 2}},
        {"compute_loss_func": squared_loss},
        {
            "convert": lambda samples: datasets.Dataset.from_list(
                [{**x, "id": 1, "text": "a"} for x in with_masks(samples)]
            )
        },
        {
            "convert": lambda samples: (
                datasets.Dataset.from_list(samples[::-1]).select(range(23, -1, -1)).with_format("torch")
            )
        },
        {
            "convert": lambda samples: datasets.Dataset.from_list(samples).to_iterable_dataset(),
            "settings": {"max_steps": 5},
        },
        {"make_model": lambda: tiny("llama", attn_implementation="eager")},
        {"make_model": lambda: tiny("mistral", config={"sliding_window": 3, "initializer_range": 0.3})},
        {"make_model": lambda: tiny("gpt2", config={"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0})},
    ],
    ids="smoothing checkpointing workers loss_func dataset selection stream eager window gpt2".split(),
)
def test_the_updates_are_the_stock_trainers(options, tmp_path):
    stock_and_packed(tmp_path, **options)


@pytest.mark.parametrize(
    "family, auto", [("xlm-roberta", AutoModelForMaskedLM), ("bert", AutoModelForTokenClassification)]
)
def test_an_encoder_keeps_its_first_labels_and_its_positions(family, auto, tmp_path):
    samples = [{**each, "labels": [token % 2 for token in each["input_ids"]]} for each in samples_of(8)]
    model = tiny(family, auto, NO_DROPOUT)
    loss = model(**pad(samples)).loss
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
    settings = {"gradient_accumulation_steps": 99, "per_device_train_batch_size": 1}
    trainer = make(tmp_path, model, settings=settings, train_dataset=[*samples, *without_labels(samples)])
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same(updates(trainer), ([loss.item()], [expected]))
    with pytest.raises(ValueError, match="sample 0 has no 'labels'"):
        trainer.evaluate([{"input_ids": [5, 6]}])


@pytest.mark.parametrize("first", [False, True])
def test_a_compute_loss_of_the_users_gets_all_logits(first, tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return squared_loss(model(**inputs), inputs["labels"], num_items_in_batch)

    cls = type("T", (PackedTrainer, Own), {"compute_loss": Own.compute_loss} if first else {})
    samples, settings = samples_of(12), {"gradient_accumulation_steps": 99}
    expected = updates(make(tmp_path, None, Own, settings, train_dataset=samples))
    assert_same(updates(make(tmp_path, None, cls, settings, train_dataset=samples)), expected)


class Adapter(torch.nn.Module):
    """Stands around a frozen model, as PEFT's wrappers do."""

    def __init__(self):
        super().__init__()
        self.inner = llama().requires_grad_(False)
        self.config, self.shift = self.inner.config, torch.nn.Parameter(torch.zeros(32))

    def forward(self, input_ids, attention_mask=None, labels=None, logits_to_keep=None, **others):
        embeds = self.inner.get_input_embeddings()(input_ids) + self.shift
        return self.inner(inputs_embeds=embeds, attention_mask=attention_mask, labels=labels, **others)


def test_a_wrapper_that_swallows_logits_to_keep_trains_as_with_the_stock_trainer(tmp_path):
    stock_and_packed(tmp_path, Adapter)


@pytest.mark.parametrize("keep", [False, True])
def test_a_step_attends_by_sequence_runs_the_head_on_labels_and_leaves_the_model_plain(keep, tmp_path):
    samples, seen = samples_of(24), []
    trainer = make(tmp_path, train_dataset=samples, keep_attention=keep)
    config = trainer.model.config
    trainer.model.lm_head.register_forward_hook(lambda _, __, y: seen.append((config._attn_implementation, len(y))))
    trainer.train()
    assert {name for name, _ in seen} == {"sdpa" if keep else "rfx"} and config._attn_implementation == "sdpa"
    assert sum(count for _, count in seen) == sum(sum(each["completion_mask"]) for each in with_masks(samples))
    trainer.save_model()
    assert "rfx" not in (tmp_path / "config.json").read_text()


def test_a_model_that_differs_under_rfx_attention_keeps_its_own(tmp_path):
    def model():
        made = llama()
        made.lm_head.register_forward_hook(lambda _, __, y: y * (1 + (made.config._attn_implementation == "rfx")))
        return made

    with pytest.warns(UserWarning, match="keeps its own attention"):
        stock_and_packed(tmp_path, model)


def test_a_model_that_mixes_sequences_is_refused_also_from_model_init(tmp_path):
    with pytest.raises(AssertionError, match="BloomForCausalLM mixes packed sequences"):
        make(tmp_path, tiny("bloom"))
    models = [tiny("bloom"), llama(), llama()]
    trainer = make(tmp_path, model_init=lambda: models.pop(), train_dataset=samples_of(4))
    trainer.train()
    with pytest.raises(AssertionError, match="mixes packed sequences"):
        trainer.train()


def test_a_model_without_a_loss_is_refused(tmp_path):
    with pytest.raises(TypeError, match="LlamaModel gives no loss"):
        make(tmp_path, tiny("llama", transformers.AutoModel))


def test_the_order_follows_the_seed_and_the_epoch(tmp_path):
    trainer = make(tmp_path, train_dataset=samples_of(24))
    first, loader = rows_in(trainer), trainer.get_train_dataloader()
    epochs = [[batch["input_ids"].tolist() for batch in loader] for _ in range(2)]
    assert first == epochs[0] != epochs[1] and max(map(len, first)) == 2
    trainer.args.seed = 1
    assert rows_in(trainer) != first
    trainer.args.data_seed = 42
    assert rows_in(trainer) == first


def test_a_causal_model_learns_every_token_if_there_are_no_labels(tmp_path):
    samples, trainer = [{"input_ids": each["input_ids"]} for each in samples_of(5)], make(tmp_path)
    loss = alone(trainer.model, [{**each, "labels": each["input_ids"]} for each in samples])[1]
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    result = trainer.predict(samples)
    assert len(result.predictions) == 5 and result.label_ids is None and "test_loss" not in result.metrics
    with pytest.warns(UserWarning, match="no token has a label"):
        assert trainer.evaluate(without_labels(samples_of(5)))["eval_loss"] == 0


def test_padded_logits_are_no_larger_than_the_rows(tmp_path):
    trainer = make(tmp_path)
    loader = trainer.get_test_dataloader([{"input_ids": [5] * length} for length in [12, *[2] * 30]])
    shapes = [trainer.prediction_step(trainer.model, batch, False)[1].shape[:2].numel() for batch in loader]
    assert max(shapes) == 2 * ROW


def test_further_outputs_and_the_inputs_are_divided_among_the_samples_too(tmp_path):
    samples, given = samples_of(5), []
    settings, model = {"include_for_metrics": ["inputs"]}, llama(output_hidden_states=True)
    trainer = make(tmp_path, model, settings=settings, compute_metrics=lambda each: given.append(each) or {})
    trainer.evaluate(samples)
    assert [ids[ids >= 0].tolist() for ids in given[0].inputs] == [each["input_ids"] for each in samples]
    embeddings, valid = given[0].predictions[1][0], given[0].inputs >= 0
    assert_same(torch.tensor(embeddings[valid]), model.get_input_embeddings()(torch.tensor(given[0].inputs[valid])))


def test_a_balancing_loss_sees_no_tails(tmp_path):
    trainer = make(tmp_path, tiny("mixtral", config={"output_router_logits": True}), train_dataset=samples_of(4))
    with pytest.raises(ValueError, match="balancing loss would count"):
        trainer.train()
    trainer.args.per_device_eval_batch_size = 1
    with pytest.raises(ValueError, match="'router_logits' is not one for each token"):
        trainer.predict(samples_of(4))
    assert len(trainer.predict(samples_of(4), ignore_keys=["router_logits"]).predictions) == 4


def test_persistent_workers_of_evaluation_are_started_once(tmp_path):
    settings = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = make(tmp_path, settings=settings, eval_dataset=samples_of(9))
    for samples in (None, samples_of(4), None):
        loss = alone(trainer.model, samples or samples_of(9))[1]
        assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert trainer.get_eval_dataloader() is trainer.get_eval_dataloader()


LONG = [{"input_ids": [5, 6]}, {"input_ids": list(range(4, 34))}]


def test_an_overlong_sample_is_an_error_before_the_first_step(tmp_path):
    for options in ({"train_dataset": LONG}, {"train_dataset": LONG[:1], "eval_dataset": {"a": LONG}}):
        trainer = make(tmp_path, settings={"eval_strategy": "epoch" if "eval_dataset" in options else "no"}, **options)
        with pytest.raises(ValueError, match="sample 1 with 30 tokens.*overlong="):
            trainer.train()
        assert trainer.state.global_step == 0
    with pytest.raises(ValueError, match="PackedTrainer: sample 1 of the train_dataset has 30 tokens"):
        make(tmp_path, settings={"max_steps": 1}, train_dataset=Stream(LONG)).train()


@pytest.mark.parametrize("overlong, pieces", [("drop", []), ("truncate", [(4, 28)]), ("split", [(4, 28), (28, 34)])])
def test_an_overlong_sample_is_treated_as_chosen(overlong, pieces, tmp_path):
    settings = {"gradient_accumulation_steps": 9}
    trainer = make(tmp_path, settings=settings, train_dataset=LONG, overlong=overlong)
    kept = [{"input_ids": ids, "labels": ids} for ids in ([5, 6], *(list(range(*piece)) for piece in pieces))]
    loss = alone(trainer.model, kept)[1]
    assert [trainer.evaluate(LONG)["eval_loss"], *updates(trainer)[0]] == pytest.approx([loss, loss], rel=1e-5)
    if overlong == "truncate":
        assert trainer.predict(LONG).predictions.shape == (2, ROW, 64)
    else:
        with pytest.raises(ValueError, match="predictions are one for each sample"):
            trainer.predict(LONG)


@pytest.mark.parametrize(
    "extra, settings, reason",
    [
        ({"weights": [1, 0]}, {}, "could be a mask"),
        ({"logits_to_keep": 1}, {}, "forward takes it"),
        ({"score": 0.5}, {"remove_unused_columns": False}, "remove_unused_columns=False"),
    ],
)
def test_a_key_that_cannot_take_effect_is_an_error_unless_it_is_ignored(extra, settings, reason, tmp_path):
    samples = [{"input_ids": [5, 6], "completion_mask": [0, 1], "text": "a", **extra}]
    with pytest.raises(ValueError, match=f"{reason}.*ignore="):
        rows_in(make(tmp_path, settings=settings, train_dataset=samples))
    assert rows_in(make(tmp_path, settings=settings, train_dataset=samples, ignore=list(extra))) == [[[5, 6]]]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"data_collator": pad}, "data_collator would have no effect"),
        ({"overlong": "cut"}, "PackedTrainer: overlong must be one of"),
        ({"max_seqs": 0}, "max_seqs must be at least 1"),
        ({"row_length": 1}, "row_length must be at least 2"),
        ({"settings": {"train_sampling_strategy": "group_by_length"}}, "train_sampling_strategy"),
        ({"settings": {"dataloader_drop_last": True}}, "dataloader_drop_last"),
        ({"settings": {"accelerator_config": {"split_batches": True}}}, "split_batches"),
        ({"settings": {"label_names": ["tags"]}}, "label_names"),
        ({"settings": {"include_for_metrics": ["loss"]}}, "include_for_metrics"),
        ({"settings": {"neftune_noise_alpha": 5.0}}, "neftune_noise_alpha"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_named(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        make(tmp_path, **options)


def test_what_is_wrong_at_training_time_is_named(tmp_path):
    trainer = make(tmp_path)
    for dataset, message in ((None, "nothing to train on"), ([], "has no sample"), ([{"text": "a"}], "Tokenize them")):
        trainer.train_dataset = dataset
        with pytest.raises(ValueError, match=message):
            trainer.train()
    trainer.data_collator = pad
    with pytest.raises(ValueError, match="data_collator"):
        trainer.train()
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match="DataParallel"):
        trainer.train()


PLAIN = {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}


@pytest.mark.parametrize(
    "sample, message",
    [
        (PLAIN | {"input_ids": torch.tensor([[5, 6, 7]])}, r"shape \[1, 3\] in sample 20 .*Take \[0\]"),
        (PLAIN | {"input_ids": [[5, 6], [7, 8]]}, r"shape \[2, 2\] in sample 20"),
        (PLAIN | {"labels": [6, 7]}, "sample 20 .* 3 'input_ids', but 2 entries in 'labels'"),
        (PLAIN | {"labels": None}, "'labels' is None in sample 20"),
        (PLAIN | {"labels": 1}, "no list of numbers in sample 20"),
        (PLAIN | {"completion_mask": [0, 1, 1]}, "sample 20 .* has 'completion_mask', but sample 0 has not"),
        ({"input_ids": [5]}, "sample 0 has 'labels', but sample 20 .* has not"),
        (PLAIN | {"weights": [1, 1, 1]}, "'weights' to the model"),
    ],
)
def test_a_bad_sample_is_named_before_the_first_step_or_when_a_stream_gives_it(sample, message, tmp_path):
    samples, trainer = [*[PLAIN] * 20, sample], make(tmp_path)
    in_arrow = sample.keys() == PLAIN.keys() and sample["labels"] in ([6, 7], None)
    for dataset in (samples, *([datasets.Dataset.from_list(samples)] if in_arrow else [])):
        trainer.train_dataset = dataset
        with pytest.raises(ValueError, match=f"^PackedTrainer: .*{message}"):
            trainer.get_train_dataloader()
    trainer.train_dataset = Stream(samples)
    with pytest.raises(ValueError, match=f"^PackedTrainer: .*{message}"):
        rows_in(trainer)


def test_an_error_about_a_batch_names_the_trainer_and_the_samples(tmp_path):
    with pytest.raises(ValueError, match=r"^PackedTrainer: in the batch of the samples \[0\], the attention_mask"):
        make(tmp_path).evaluate([PLAIN | {"attention_mask": [1, 1, 0]}])


def test_a_key_that_the_loader_sets_is_refused(tmp_path):
    with pytest.raises(ValueError, match="^PackedTrainer: .* 'epoch'.* Rename"):
        make(tmp_path).evaluate([PLAIN | {"epoch": 3}])


def test_lengths_that_change_are_refused_and_work_in_a_stream(tmp_path):
    class Cropped:
        def __init__(self, lengths):
            self.lengths = lengths

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {"input_ids": [5] * next(self.lengths)}

        def set_epoch(self, epoch):
            self.lengths = itertools.repeat(4)

    message = "^PackedTrainer: sample . .* had 2 tokens .* IterableDataset"
    trainer = make(tmp_path, train_dataset=Cropped(itertools.count(2)))
    with pytest.raises(ValueError, match=message):
        trainer.get_train_dataloader()
    trainer.train_dataset = Cropped(itertools.repeat(2))
    with pytest.raises(ValueError, match=message):
        rows_in(trainer)
    trainer.train_dataset = Stream({"input_ids": [5] * length} for length in (2, 3))
    assert rows_in(trainer) == [[[5] * 5]]


@pytest.mark.parametrize(
    "family, limit", [("gpt2", 16), ("opt", 16), ("xlm-roberta", 14), ("gptj", 16), ("llama", None)]
)
def test_a_sample_must_fit_the_models_table_of_positions(family, limit, tmp_path):
    auto = AutoModelForMaskedLM if family == "xlm-roberta" else transformers.AutoModelForCausalLM
    model = tiny(family, auto, {"max_position_embeddings": 16, "ffn_dim": 32, "rotary_dim": 8})
    trainer = make(tmp_path, model, keep_attention=True)
    fits, long = [{"input_ids": [5] * length, "labels": [5] * length} for length in (limit or 20, (limit or 20) + 1)]
    assert trainer.evaluate([fits])["eval_loss"] > 0
    assert trainer.evaluate([long | {"seq_lengths": [2, len(long["labels"]) - 2]}])["eval_loss"] > 0
    for dataset in ([fits, long], datasets.Dataset.from_list([fits, long])) if limit else ():
        trainer.train_dataset = dataset
        with pytest.raises(ValueError, match=f"sample 1 .* positions for {limit}.*row_length={limit}"):
            trainer.get_train_dataloader()


@pytest.mark.parametrize(
    "overlong, sample",
    [
        ("truncate", {"input_ids": [5] * 30, "completion_mask": [0] * ROW + [1] * 6}),
        ("drop", {"input_ids": [5] * 30, "completion_mask": [1] * 30}),
        ("split", {"input_ids": [5] * 25, "completion_mask": [0] * ROW + [1]}),
        ("error", {"input_ids": [5, 6], "completion_mask": [1, 0]}),
    ],
)
def test_a_training_set_without_a_label_is_refused(overlong, sample, tmp_path):
    samples = [sample, {"input_ids": [5, 6], "completion_mask": [0, 0]}]
    trainer = make(tmp_path, train_dataset=samples, overlong=overlong)
    with pytest.raises(ValueError, match="no token of the train_dataset.* has a label"):
        trainer.train()
    samples.append({"input_ids": [5, 6], "completion_mask": [0, 1]})
    assert rows_in(trainer)


def test_all_padding_of_preprocessed_logits_is_minus_100(tmp_path):
    def preprocess(logits, labels):
        best = logits.argmax(2)
        return best, {"hits": best[:, :-1] == labels[:, 1:], "first": logits[:, 0, :5], "sum": logits.sum((1, 2))}

    samples = [{"input_ids": [5] * length, "labels": [5] * length} for length in (5, 1, 3, 4, 2, 12, 2)]
    trainer = make(tmp_path, preprocess_logits_for_metrics=preprocess, max_seqs=1)
    best, others = trainer.predict(samples).predictions
    assert trainer.preprocess_logits_for_metrics is preprocess
    for index, logits in enumerate(alone(trainer.model, samples)[0]):
        padding = [-100] * (12 - len(logits))
        assert best[index].tolist() == logits.argmax(1).tolist() + padding
        assert others["hits"][index].tolist() == (logits.argmax(1)[:-1] == 5).tolist() + padding
        assert_same(torch.tensor(others["first"][index]), logits[0, :5])
        assert_same(torch.tensor(others["sum"][index]), logits.sum())


@pytest.mark.parametrize("causal", [True, False])
def test_an_auxiliary_loss_does_not_hide_whether_labels_are_shifted(causal, tmp_path):
    def add_a_term(_, __, output):
        if output.loss is not None:
            output.loss = output.loss.nan_to_num() + 0.5

    model = llama() if causal else tiny("bert", AutoModelForMaskedLM)
    model.register_forward_hook(add_a_term)
    (batch,) = make(tmp_path, model, train_dataset=[PLAIN, PLAIN]).get_train_dataloader()
    assert batch["labels"].tolist() == [[-100 if causal else 5, 6, 7] * 2]


def test_importing_the_mixin_does_not_import_transformers():
    code = (
        "import sys; from rfx_torch import PackedTrainer; assert not {'transformers', 'accelerate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[3])


def test_bases_with_which_the_mixin_cannot_work_are_refused():
    with pytest.raises(TypeError, match="no effect behind the Trainer"):
        type("T", (Trainer, PackedTrainer), {})
    with pytest.raises(TypeError, match="bypass Seq2SeqTrainer.prediction_step"):
        type("T", (PackedTrainer, Seq2SeqTrainer), {})
    with pytest.raises(TypeError, match="it is a mixin"):
        PackedTrainer(row_length=8)
    with pytest.raises(ValueError, match="data_collator"):
        Packed(None, None, pad, row_length=8)
