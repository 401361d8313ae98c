import warnings

import pytest
import torch
import transformers

from rfx.data import collate
from rfx_torch import assert_packing_safe, transformers_inputs
from tests.rfx_torch.tiny_models import HOLD, MIX, tiny

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", [*HOLD, "mixtral"])
def test_a_model_that_keeps_sequences_apart_passes_in_silence(family, dtype):
    model = tiny(family, dtype=dtype).train()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_packing_safe(model, position_ids_start=2 if family == "xlm-roberta" else None)
    assert [str(each.message) for each in caught if "assert_packing_safe" in str(each.message)] == []


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", MIX)
def test_a_model_that_mixes_sequences_is_caught(family, dtype):
    model = tiny(family, dtype=dtype)
    with pytest.raises(AssertionError, match=f"{type(model).__name__} mixes packed sequences.* padded batches"):
        assert_packing_safe(model)


def test_rounding_under_autocast_is_not_taken_for_a_fault():
    with torch.autocast("cpu"):
        assert_packing_safe(tiny("llama"))
        with pytest.raises(AssertionError, match="mixes packed sequences"):
            assert_packing_safe(tiny("distilbert"))


def test_the_first_position_of_the_model_is_named():
    with pytest.raises(AssertionError, match="Pass position_ids_start=2, and not 0, here and to transformers_inputs"):
        assert_packing_safe(tiny("xlm-roberta"))
    with pytest.raises(AssertionError, match="Pass position_ids_start=2, and not 0"):
        assert_packing_safe(tiny("xlm-roberta"), position_ids_start=0)
    with pytest.raises(AssertionError, match="Pass position_ids_start=0, and not 2"):
        assert_packing_safe(tiny("bert"), position_ids_start=2)


def test_a_model_that_mixes_only_in_several_rows_is_caught():
    def drop_positions(module, args, kwargs):
        return args, kwargs | {"position_ids": None} if len(kwargs["input_ids"]) > 1 else kwargs

    model = tiny("llama")
    model.register_forward_pre_hook(drop_positions, with_kwargs=True)
    with pytest.raises(AssertionError, match="mixes packed sequences: in a batch of 2 row"):
        assert_packing_safe(model)


def test_a_model_whose_positions_run_through_the_row_is_caught():
    model = tiny("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    with pytest.raises(AssertionError, match="gives other results for packed sequences .* ignore position_ids"):
        assert_packing_safe(model)


def test_a_head_that_pools_the_row_is_caught():
    with pytest.raises(AssertionError, match="gives one result for a whole row"):
        assert_packing_safe(tiny("bert", transformers.AutoModelForSequenceClassification))


def test_a_model_that_refuses_the_arguments_is_caught():
    model = tiny("bert")
    model.forward = lambda input_ids: (model.embeddings(input_ids),)
    with pytest.raises(AssertionError, match="refuses packed inputs: .*position_ids"):
        assert_packing_safe(model)

    def refuse(module, args, kwargs):
        if "seq_idx" in kwargs:
            raise ValueError("a kernel is missing")

    model = tiny("llama")
    model.register_forward_pre_hook(refuse, with_kwargs=True)
    with pytest.raises(AssertionError, match="refuses packed inputs: a kernel is missing"):
        assert_packing_safe(model)


def test_an_encoder_with_a_decoder_is_caught():
    with pytest.raises(AssertionError, match="T5Model has an encoder and a decoder"):
        assert_packing_safe(tiny("t5"))


def test_a_broken_model_does_not_pass():
    model = tiny("gpt2")
    torch.nn.init.constant_(model.transformer.ln_f.bias, torch.nan)
    with pytest.raises(ValueError, match="gives NaN or inf for a single sequence"):
        assert_packing_safe(model)
    with pytest.raises(TypeError, match="expected a model of transformers"):
        assert_packing_safe(torch.nn.Linear(1, 1))
    model.config = transformers.ViTConfig()
    with pytest.raises(TypeError, match="has no vocab_size. Pass a model that takes input_ids"):
        assert_packing_safe(model)


def test_the_model_and_the_random_numbers_are_left_as_they_were():
    holds, mixes = tiny("bert").train(), tiny("distilbert").train()
    holds.embeddings.eval()
    modules = [*holds.modules(), *mixes.modules()]
    modes, state = [module.training for module in modules], torch.get_rng_state()
    assert_packing_safe(holds)
    with pytest.raises(AssertionError):
        assert_packing_safe(mixes)
    assert [module.training for module in modules] == modes
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("return_dict", [True, False])
def test_a_loss_before_the_logits_is_not_taken_for_them(return_dict):
    model = tiny("mixtral", config={"output_router_logits": True})
    model.register_forward_hook(lambda _, args, output: output if return_dict else output.to_tuple())
    assert model(torch.tensor([[4, 5]]))[0].ndim == 0
    assert_packing_safe(model)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
LIMITED = {
    "floor_scale": ("llama4_text", {"floor_scale": 41, "no_rope_layers": [1, 0], "attn_scale": 2.0}),
    "longrope": ("phi3", {"original_max_position_embeddings": 40, "rope_parameters": LONGROPE}),
    "dynamic rope": (
        "llama",
        {"max_position_embeddings": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 9.0}},
    ),
}


@pytest.mark.parametrize("setting", LIMITED)
def test_a_model_that_changes_beyond_some_length_passes_only_for_rows_within_that(setting):
    family, config = LIMITED[setting]
    model = tiny(family, config={"max_position_embeddings": 99, "initializer_range": 0.3} | config)
    for row_length in (None, 41):
        with pytest.raises(AssertionError, match=f"more than 40 tokens, .* because of its {setting}.* as row_length"):
            assert_packing_safe(model, row_length=row_length)
    assert_packing_safe(model, row_length=40)

    last, before = [9, 8, 7, 6, 5], 60
    alone = model(torch.tensor([last])).logits
    packed = model(**transformers_inputs(collate([{"input_ids": [4] * before}, {"input_ids": last}]))).logits
    assert (packed[:, before:] - alone).abs().max() > 0.01


@pytest.mark.parametrize("limit, row_length", [(100, None), (200, 256)])
@pytest.mark.parametrize("goes_by", ["the place in the row", "the longest sequence"])
def test_a_limit_that_no_setting_tells_of_is_found_in_a_full_row(goes_by, limit, row_length):
    def change(module, args, kwargs, output):
        if goes_by == "the place in the row":
            output.logits[:, limit:] *= 2
        elif "position_ids" in kwargs and kwargs["position_ids"].max() >= limit:
            output.logits *= 2

    model = tiny("llama", config={"max_position_embeddings": 512})
    model.register_forward_hook(change, with_kwargs=True)
    assert_packing_safe(model, row_length=limit)
    with pytest.raises(AssertionError, match=f"at the end of a row of {row_length or 128}, or beside a long"):
        assert_packing_safe(model, row_length=row_length)


def test_a_model_that_differs_only_for_long_sequences_is_caught():
    def forget_the_window(module, args, kwargs):
        module.config.sliding_window = None if "position_ids" in kwargs else 16

    model = tiny("mistral", config={"max_position_embeddings": 64, "initializer_range": 0.3, "sliding_window": 16})
    assert_packing_safe(model)
    model.register_forward_pre_hook(forget_the_window, with_kwargs=True)
    with pytest.raises(AssertionError, match="at the end of a row of 64"):
        assert_packing_safe(model)


def test_by_default_no_row_is_longer_than_the_model_takes():
    assert_packing_safe(tiny("gpt_neo", config={"attention_types": [[["global", "local"], 1]]}))
