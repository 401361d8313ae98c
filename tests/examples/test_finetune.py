import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from examples.finetune import main, tokenized

LENGTH = 40


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def held_out(tokenizer):
    return tokenized(tokenizer)[::50]


@torch.no_grad()
def each_alone(folder, samples):
    """The mean loss of the answers' tokens, with neither padding nor packing."""
    model, losses = AutoModelForCausalLM.from_pretrained(folder), []
    for sample in samples:
        ids, mask = (torch.tensor(sample[key][:LENGTH]) for key in ("input_ids", "completion_mask"))
        logits = model(ids[None]).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[mask[1:] == 1])
    return torch.cat(losses).mean().item()


def test_only_the_answer_is_learned(tokenizer, held_out):
    for sample in held_out:
        count = sample["completion_mask"].index(1)
        assert re.fullmatch(r"Continue this text on \S+:( \S+){4}", tokenizer.decode(sample["input_ids"][:count]))
        assert all(sample["completion_mask"][count:]) and sample["input_ids"][-1] == tokenizer.eos_token_id


@pytest.mark.slow
def test_it_reports_the_losses_of_the_model_that_it_loads_and_of_the_one_it_saves(
    tokenizer, held_out, tmp_path, capsys
):
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt2", n_embd=8, n_layer=1, n_head=2, initializer_range=0.5)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "tiny")
    tokenizer.save_pretrained(tmp_path / "tiny")
    main(f"--out {tmp_path}/tuned --model {tmp_path}/tiny --length {LENGTH} --steps 4".split())
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", capsys.readouterr().out).groups())
    assert [before, after] == pytest.approx(
        [each_alone(tmp_path / name, held_out) for name in ("tiny", "tuned")], abs=3e-5
    )
    assert after < before - 1e-4
