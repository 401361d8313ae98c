import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from examples.finetune import flattened, load, main, packed, packed_batches, padded, parse, tokenized

ROOT = Path(__file__).parents[2]
OPTIONS = parse(["--out", "unused", "--length", "40"])
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(OPTIONS.model)


@pytest.fixture(scope="module")
def dataset(tokenizer):
    return tokenized(tokenizer, OPTIONS.length)


@pytest.fixture(scope="module")
def tiny(tokenizer, tmp_path_factory):
    """The folder of a tiny random model."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt2", n_embd=8, n_layer=1, n_head=2, initializer_range=0.5)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def each_alone(model, samples):
    """The mean loss of all answers' tokens, and the norm of its gradient, with neither padding nor packing."""
    total = 0
    for sample in samples:
        logits = model(torch.tensor([sample["input_ids"]])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(sample["labels"][1:]), reduction="sum")
    loss = total / sum(label != -100 for sample in samples for label in sample["labels"])
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss.item(), sum(gradient.square().sum() for gradient in gradients).sqrt().item()


def check_first_update(log, name, batches):
    packed_loss, padded_loss = map(float, re.search(r"loss (\S+) packed, (\S+) padded", log).groups())
    norm, difference = map(float, re.search(r"norm (\S+), which differs .* by (\S+)", log).groups())
    loss, expected_norm = each_alone(load(name)[0], [sample for batch in batches for sample in batch])
    assert (packed_loss, padded_loss, norm) == pytest.approx((loss, loss, expected_norm), rel=1e-4)
    assert difference < 1e-4 * norm


def test_only_the_answer_has_labels(tokenizer, dataset):
    for sample in dataset[::50]:
        count = sample["labels"].count(-100)
        assert re.fullmatch(r"Continue this text on \S+:( \S+){4}", tokenizer.decode(sample["input_ids"][:count]))
        assert sample["labels"][count:] == sample["input_ids"][count:] != []
        assert sample["labels"][-1] == tokenizer.eos_token_id


def test_all_layouts_in_the_race_compute_the_same_loss(tiny, dataset):
    model, samples = load(tiny)[0], next(iter(packed_batches(dataset, OPTIONS)))
    assert len(samples) > OPTIONS.rows
    losses = [model(**inputs).loss.item() for inputs in (packed(samples, OPTIONS), padded(samples), flattened(samples))]
    assert losses == pytest.approx([each_alone(model, samples)[0]] * 3, rel=1e-5)


@pytest.mark.slow
def test_one_process_checks_trains_saves_and_races(tiny, dataset, tmp_path, capsys):
    main(["--out", str(tmp_path), "--model", tiny, "--length", "40", "--steps", "2", "--race", "1"])
    log = capsys.readouterr().out
    check_first_update(log, tiny, itertools.islice(packed_batches(dataset, OPTIONS), OPTIONS.accumulate))
    assert not torch.equal(*(load(name)[0].lm_head.weight for name in (tiny, str(tmp_path))))
    fills = dict(re.findall(r"^(\w[\w, ]*\w) +\d+ +(\S+)% +\d+ +\S+x$", log, re.M))
    assert list(fills) == ["padded, shuffled", "padded, sorted", "flattened", "packed rows"]
    assert float(fills["padded, shuffled"]) < float(fills["padded, sorted"]) <= float(fills["flattened"]) == 100


@pytest.mark.slow
def test_distilgpt2_on_two_ranks_with_accumulation_gets_the_update_of_each_sample_alone(dataset, tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    script = "--local-addr 127.0.0.1 examples/finetune.py --length 40 --rows 1 --accumulate 2 --steps 1 --race 0"
    command = [sys.executable, *TORCHRUN.split(), *script.split(), "--out", tmp_path]
    with subprocess.Popen(
        command, cwd=ROOT, env=env | {"CUDA_VISIBLE_DEVICES": ""}, text=True, stdout=subprocess.PIPE
    ) as run:
        try:
            log, _ = run.communicate(timeout=600)
        finally:
            run.terminate()  # torchrun passes this on to its ranks
    assert run.returncode == 0 and "on 2 rank(s)" in log, log
    options = parse(["--out", "unused", "--length", "40", "--rows", "1"])
    batches = list(itertools.islice(packed_batches(dataset, options), 4))
    assert max(map(len, batches)) > 1
    check_first_update(log, options.model, batches)


@pytest.mark.parametrize("option, message", [("--steps=0", "must be at least 1"), ("--length=3", "No paragraph fits")])
def test_options_that_leave_nothing_to_train_are_refused(tiny, option, message, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--out", str(tmp_path), "--model", tiny, option])
    assert message in f"{stop.value} {capsys.readouterr().err}"
