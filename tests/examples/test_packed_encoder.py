import re

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from examples.packed_encoder import MODEL, embed_packed, main, paragraphs

TEXTS = [*paragraphs(6), ""]
OPTIONS = {"truncation": True, "max_length": 96, "return_tensors": "pt"}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def plain():
    return AutoModel.from_pretrained(MODEL).requires_grad_(False)


@pytest.fixture(scope="module")
def alone(tokenizer, plain):
    return torch.cat([plain(**tokenizer(text, **OPTIONS)).last_hidden_state.mean(1) for text in TEXTS])


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_sentence_is_embedded_as_if_alone(tokenizer, alone, side):
    model = AutoModel.from_pretrained(MODEL, attn_implementation="per_sequence").requires_grad_(False)
    encoded = tokenizer(TEXTS, padding=True, padding_side=side, **OPTIONS)
    assert encoded["attention_mask"][-1, 0] == (side == "right")
    torch.testing.assert_close(embed_packed(model, encoded), alone, rtol=0, atol=1e-4)


def test_an_all_ones_mask_on_the_packed_row_would_mix_the_sentences(tokenizer, plain, alone):
    def unmasked(input_ids, **inputs):
        return plain(input_ids, torch.ones_like(input_ids), **inputs)

    unmasked.config = plain.config
    assert (embed_packed(unmasked, tokenizer(TEXTS, padding=True, **OPTIONS)) - alone).abs().max() > 0.1


@pytest.mark.slow
def test_the_race_reports_all_three_and_their_agreement(capsys):
    main(count=4)
    output = capsys.readouterr().out
    assert re.findall(r"(p\w+, \w+) +\d+% padding", output) == [
        "padded, shuffled",
        "padded, sorted",
        "packed, shuffled",
    ]
    assert float(output.split()[-1]) < 1e-4
