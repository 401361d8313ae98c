"""attn_implementation="rfx" against eager attention on each sequence alone."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

import rfx_torch
from rfx.data import collate, collate_rows
from tests.rfx_torch.tiny_models import tiny

SEQUENCES = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15], [16, 17, 18], [20, 21, 22, 23, 24, 25]]
SAMPLES = [{"input_ids": ids, "row_idx": int(index > 1)} for index, ids in enumerate(SEQUENCES)]
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "mistral": {"sliding_window": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False, "initializer_range": 0.1},
    "bert": {},
    "gemma2": GROUPED | {"sliding_window": 3, "attn_logit_softcapping": 0.5},
    "gpt_oss": GROUPED | {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {"attention_chunk_size": 4, "attn_temperature_tuning": False},
    "modernbert": {"local_attention": 4},
}


@pytest.fixture(autouse=True)
def _registered():
    rfx_torch.register_attention()


def _model(family, implementation="rfx", auto=transformers.AutoModel, **config):
    config = {"initializer_range": 0.2} | CONFIGS.get(family, {}) | config
    return tiny(family, auto, config, attn_implementation=implementation)


def _one_row():
    return rfx_torch.transformers_inputs(collate(SAMPLES)), torch.ones(1, 20, dtype=torch.bool)


def _rows():
    batch = collate_rows(SAMPLES, length=14)
    return rfx_torch.transformers_inputs(batch), torch.from_numpy(batch["segment_ids"].raw_tensor) > 0


def _flattened():
    return transformers.DataCollatorWithFlattening()(SAMPLES), torch.ones(1, 20, dtype=torch.bool)


def _padded(side="left"):
    rows = [torch.tensor(ids) for ids in SEQUENCES]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    positions = ((ids > 0).cumsum(1) - 1).clamp(min=0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "position_ids": positions}, ids > 0


def _masked_tails():
    inputs, used = _rows()
    return inputs | {"attention_mask": used}, used


def _with_gradients(model, states):
    loss = (states * torch.arange(states.numel()).view_as(states).cos()).sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return states, torch.cat([each.flatten() for each in gradients])


def _alone(model):
    return _with_gradients(model, torch.cat([model(torch.tensor([ids]))[0][0] for ids in SEQUENCES]))


def _together(model, inputs, used):
    return _with_gradients(model, model(**inputs)[0][used])


def _assert_close(results, expected, tolerance=1e-4):
    for result, right in zip(results, expected, strict=True):
        assert (result - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("family", CONFIGS)
def test_values_and_gradients_are_those_of_each_sequence_alone(family):
    model = _model(family, "eager")
    expected = _alone(model)
    model.set_attn_implementation("rfx")
    assert model.config._attn_implementation == "rfx"
    for batch in [_one_row(), _rows(), _padded("left"), _padded("right"), _flattened(), _masked_tails()]:
        _assert_close(_together(model, *batch), expected)


def test_the_sequences_may_be_known_only_to_the_mask_or_by_seq_idx():
    model, (inputs, used) = _model("llama4_text"), _one_row()
    expected, plain = (
        _alone(_model("llama4_text", "eager")),
        {key: inputs[key] for key in ("input_ids", "position_ids")},
    )
    _assert_close(_together(model, plain | {"use_cache": False}, used), expected)
    _assert_close(_together(model, plain | {"seq_idx": inputs["seq_idx"]}, used), expected)


@pytest.mark.parametrize("family", ["llama", "bert", "gemma2", "modernbert"])
def test_assert_packing_safe_passes(family):
    rfx_torch.assert_packing_safe(_model(family))


@pytest.mark.parametrize("family", ["llama", "mistral", "bert", "gemma2"])
def test_no_array_has_an_entry_for_each_pair_in_a_row(family):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    samples = [{"input_ids": [5] * length, "row_idx": 0} for length in [30] * 30 + [20] * 5]
    inputs, model = rfx_torch.transformers_inputs(collate_rows(samples, length=1024)), _model(family)
    with Largest() as largest:
        model(**inputs)[0].sum().backward()
    assert 1024 <= largest.size < 1024**2 / 4


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_dropout_drops_weights_only_in_training(family):
    model, (inputs, _) = _model(family, attention_dropout=1.0), _rows()
    assert not torch.allclose(model.train()(**inputs)[0], model.eval()(**inputs)[0], atol=0.1)
    torch.testing.assert_close(
        model.train()(**inputs)[0], _model(family, "eager", attention_dropout=1.0).train()(**inputs)[0]
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_repeats_the_dropout(reentrant):
    gradients = []
    for checkpointed in (False, True):
        model = _model("gpt2", attn_pdrop=0.5).train()
        if checkpointed:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        model(**_rows()[0])[0].cos().sum().backward()
        gradients.append([model.wte.weight.grad])
    _assert_close(*gradients)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_autocast_and_bfloat16(family):
    expected = _alone(_model(family, "eager"))
    with torch.autocast("cpu"):
        _assert_close(_together(_model(family), *_rows()), expected, 0.1)
    _assert_close(_together(_model(family).bfloat16(), *_rows()), expected, 0.1)


@pytest.mark.dynamo
def test_a_compiled_model_follows_the_lengths_of_each_batch():
    model = _model("llama", num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager")
    for samples in (SAMPLES, SAMPLES[::-1]):
        inputs = rfx_torch.transformers_inputs(collate(samples))
        torch.testing.assert_close(compiled(**inputs)[0], model(**inputs)[0])
    torch.compiler.reset()
    with pytest.raises(Exception, match="Compile without fullgraph=True"):
        torch.compile(model, backend="eager", fullgraph=True)(**inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2"])
def test_generate_gives_the_logits_of_eager_attention(family, cache):
    inputs, logits = _padded("left")[0], []
    del inputs["position_ids"]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    for implementation in ("rfx", "eager"):
        model = _model(family, implementation, transformers.AutoModelForCausalLM)
        logits.append(model.generate(**inputs, **options, cache_implementation=cache).logits)
    _assert_close(*logits)


def test_a_window_counts_the_holes_of_a_mask():
    inputs = {"input_ids": torch.tensor([SEQUENCES[0]]), "attention_mask": torch.tensor([[1, 1, 0, 1, 1, 0, 1]])}
    _assert_close(*[_model("qwen3", each)(**inputs)[0] for each in ("rfx", "eager")])


def test_a_mask_of_four_dimensions_is_obeyed():
    inputs, _ = _one_row()
    seen = (torch.rand(1, 1, 20, 20, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(
        20, dtype=torch.bool
    )
    within = inputs["seq_idx"].T == inputs["seq_idx"]
    plain = {key: inputs[key] for key in ("input_ids", "position_ids")}
    model, eager = _model("llama"), _model("llama", "eager")
    for given, expected in [(plain, seen), (inputs, seen & within)]:
        for mask in (seen, seen.float().log()):
            _assert_close(
                model(**given, attention_mask=mask)[0], eager(**plain, attention_mask=expected.float().log())[0]
            )


def test_is_causal_false_makes_a_decoder_bidirectional():
    expected = _alone(_model("llama", "eager", is_causal=False))
    inputs, used = _rows()
    _assert_close(_together(_model("llama"), inputs | {"is_causal": False}, used), expected)


@pytest.mark.parametrize("length", [7, 4], ids=["as long as the encoder's", "shorter"])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_cross_attention_and_a_position_bias(family, length):
    sizes = {"d_kv": 8, "d_ff": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    inputs = _padded("right")[0] | {"use_cache": False}
    del inputs["position_ids"]
    inputs["decoder_input_ids"] = torch.arange(5 * length).view(5, length)
    _assert_close(*[_model(family, each, **sizes)(**inputs)[0] for each in ("rfx", "eager")])


def test_the_boundaries_of_the_text_do_not_divide_an_image():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, image_size=8, patch_size=4, attn_implementation="rfx")
    model, image = transformers.SiglipVisionModel(config).eval(), torch.randn(1, 3, 8, 8)
    for offsets in (torch.tensor([0, 1, 4]), torch.tensor([0, 5, 9])):
        torch.testing.assert_close(model(image, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0], model(image)[0])


def _attend(mask, module=None, **keywords):
    """With equal scores, so each result is the mean of the positions that it sees."""
    values = torch.arange(6.0).view(1, 1, 6, 1)
    attend = transformers.AttentionInterface()["rfx"]
    return attend(module, values * 0, values, values, mask, **keywords)[0].flatten().tolist()


def _causal_mask(**options):
    config = transformers.AutoConfig.for_model("llama", attn_implementation="rfx")
    return masking_utils.create_causal_mask(config, torch.zeros(1, 6, 1), None, None, **options)


def test_a_layer_without_a_mask_goes_by_its_flags():
    layer = torch.nn.Module()
    layer.is_causal = True
    assert _attend(None, layer) == pytest.approx([0, 0.5, 1, 1.5, 2, 2.5])
    assert _attend(None, layer, sliding_window=2) == pytest.approx([0, 0.5, 1.5, 2.5, 3.5, 4.5])
    assert _attend(None, layer, is_causal=False) == pytest.approx([2.5] * 6)
    assert _attend(None, is_causal=False, sliding_window=2) == pytest.approx([0.5, 1, 2, 3, 4, 4.5])


def test_the_tokens_of_a_block_see_each_other_and_a_bias_is_added_within_packed_sequences():
    positions, blocks = torch.tensor([[0, 1, 0, 1, 2, 3]]), torch.tensor([[-1, -1, -1, 0, 0, -1]])
    assert _attend(_causal_mask(position_ids=positions, block_sequence_ids=blocks)) == pytest.approx(
        [0, 0.5, 2, 3, 3, 3.5]
    )
    bias = torch.tensor([1.0, 3, 1, 1, 0, 2]).log().view(1, 1, 1, 6)
    assert _attend(_causal_mask(position_ids=positions), position_bias=bias) == pytest.approx(
        [0, 0.75, 2, 2.5, 2.5, 3.75]
    )


def test_a_mask_function_of_the_model_is_evaluated_but_not_in_packed_rows():
    def last(row, head, query, key):
        return key == 5

    assert _attend(_causal_mask(or_mask_function=last)) == pytest.approx([2.5, 2, 2, 2.2, 2.5, 2.5])
    with pytest.raises(ValueError, match="or_mask_function.* Pass padded batches"):
        _attend(_causal_mask(or_mask_function=last, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]])))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output_attentions": True}, "output_attentions needs"),
        ({"alibi": False}, "passes alibi to its attention"),
        ({"is_causal": False}, "is_causal is False, but the model has made a causal mask"),
        ({"sliding_window": 2}, "sliding_window is 2"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, "rise from 0 to 6"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 6]), "cu_seq_lens_k": torch.tensor([0, 3, 6])}, "must be equal"),
    ],
)
def test_a_keyword_that_cannot_take_effect_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        _attend(_causal_mask(), **keywords)


def test_keywords_for_the_loss_and_options_that_are_off_pass():
    harmless = {"num_items_in_batch": torch.tensor(3), "output_attentions": False, "alibi": None, "sliding_window": 6}
    assert _attend(_causal_mask(), **harmless) == pytest.approx([0, 0.5, 1, 1.5, 2, 2.5])


def test_packed_rows_are_refused_after_a_cache_and_in_cross_attention():
    model, decoder = _model("llama"), _model("bert", is_decoder=True, add_cross_attention=True)
    with pytest.raises(ValueError, match="keys come from a cache"):
        model(**_flattened()[0], cache=model(torch.tensor([[5, 6]])).cache)
    with pytest.raises(ValueError, match="from cross-attention"):
        decoder(**_one_row()[0], encoder_hidden_states=torch.zeros(1, 20, 32))


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_that_reads_the_mask_itself_is_refused(family):
    with pytest.raises((ValueError, AttributeError), match="computes with the attention mask itself"):
        _model(family)(torch.tensor([SEQUENCES[0]]))


def _row(positions, **more):
    return {"input_ids": torch.arange(5, 5 + len(positions))[None], "position_ids": torch.tensor([positions]), **more}


@pytest.mark.parametrize("positions", [[0, 0, 1, 1, 2], [0, 1, 5, 6, 9], [3, 4, 4, 4, 5]])
@pytest.mark.parametrize("more", [{"attention_mask": torch.ones(1, 5)}, {}, {"use_cache": False}])
def test_positions_that_never_fall_mean_what_they_do_in_eager_attention(positions, more):
    _assert_close(*[_model("llama", each)(**_row(positions, **more))[0] for each in ("rfx", "eager")])


@pytest.mark.parametrize("family", ["llama", "modernbert"])
def test_positions_that_may_or_may_not_be_packed_are_refused_until_seq_idx_decides(family):
    model, eager, ones = _model(family), _model(family, "eager"), torch.ones(1, 5)
    for inputs, message in [
        (_row([0, 1, 2, 0, 1], attention_mask=ones), "with an attention_mask"),
        (_row([4, 5, 2, 3, 0], attention_mask=ones), "do not count up"),
        (_row([4, 5, 2, 3, 0]), "do not count up"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*seq_idx"):
            model(**inputs)
        whole = model(**inputs, seq_idx=torch.zeros_like(inputs["input_ids"]))
        _assert_close(whole[0], eager(**inputs | {"attention_mask": ones})[0])


@pytest.mark.parametrize("family", ["distilbert", "splinter", "gpt_bigcode", "opt"])
def test_positions_count_although_the_model_withholds_them_or_adds_a_mask(family):
    sizes = {"ffn_dim": 32, "word_embed_proj_dim": 32, "hidden_dim": 32}
    expected = _alone(_model(family, "eager", **sizes))
    _assert_close(_together(_model(family, **sizes), *_flattened()), expected)


def test_withheld_positions_count_in_copies_under_checkpointing_and_as_a_positional_argument():
    model, (inputs, used) = _model("modernbert"), _flattened()
    expected = _alone(_model("modernbert", "eager"))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        _assert_close([each(inputs["input_ids"], None, inputs["position_ids"])[0][used]], expected[:1])
    model.activation_checkpointing_enable({"use_reentrant": False})
    _assert_close(_together(model.train(), inputs, used), expected)


def test_only_a_model_that_uses_rfx_has_hooks():
    def hooks():
        return sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules())

    model = _model("llama", "sdpa", transformers.AutoModelForCausalLM)
    rfx_torch.register_attention()
    assert hooks() == 0
    model.set_attn_implementation("rfx")
    assert hooks() == 4
    model = copy.deepcopy(model)
    model.set_attn_implementation("sdpa")
    assert hooks() == 0 and b"_rfx" not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_packed_rows_are_refused_in_a_model_with_an_attention_of_its_own():
    model = _model("deberta-v2")
    model(**_padded("right")[0])
    for inputs, _ in (_flattened(), _one_row()):
        with pytest.raises(ValueError, match="DebertaV2Model has mixed them"):
            model(**inputs)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_bigcode"])
@torch.no_grad()
def test_the_cache_of_packed_rows_is_refused_until_it_is_reset(family):
    model, new = _model(family, auto=transformers.AutoModelForCausalLM), torch.tensor([[4]])
    given = transformers.DynamicCache(config=model.config)
    model(**_one_row()[0] | {"use_cache": True}, cache=given)
    made = model(**_flattened()[0], return_dict=False)[2]
    for cache in (given, made, copy.deepcopy(made)):
        with pytest.raises(ValueError, match="cache was filled from rows with several sequences"):
            model(new, cache=cache)
    given.reset()
    model(torch.tensor([[5, 6]]), cache=given)
    _assert_close(model(new, cache=given)[0], model(torch.tensor([[5, 6, 4]]))[0][:, 2:])


def test_an_interrupted_call_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, ids = _model("modernbert"), _flattened()[0]["input_ids"]
    expected = model(ids)[0]
    with model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**_flattened()[0])
    _assert_close([model.forward(ids)[0], model(ids)[0]], [expected] * 2)


@torch.no_grad()
def test_a_direct_call_of_forward_keeps_the_sequences_apart():
    inputs, used = _flattened()
    expected = torch.cat([_model("modernbert", "eager")(torch.tensor([ids]))[0][0] for ids in SEQUENCES])
    _assert_close(_model("modernbert").forward(**inputs)[0][used], expected)
    model = _model("llama")
    cache = model.forward(**inputs, use_cache=True)[1]
    with pytest.raises(ValueError, match="cache was filled from rows with several sequences"):
        model.forward(torch.tensor([[4]]), cache=cache)


@torch.no_grad()
def test_so_does_a_subclass_that_unpacks_its_batch_an_unpickled_model_and_one_that_accelerate_has_wrapped(monkeypatch):
    from accelerate import hooks

    class Unpacking(transformers.ModernBertModel):
        def forward(self, batch):
            return super().forward(**batch)

    def as_in_a_new_process():
        monkeypatch.setattr(transformers.ModernBertModel, "forward", transformers.ModernBertModel.forward.__wrapped__)

    (inputs, _), model = _flattened(), _model("modernbert")
    expected, stored = model(**inputs)[0], pickle.dumps(model)
    as_in_a_new_process()
    _assert_close(pickle.loads(stored).forward(**inputs)[0], expected)
    as_in_a_new_process()
    subclass = Unpacking(model.config).eval()
    subclass.load_state_dict(model.state_dict())
    _assert_close(subclass(inputs)[0], expected)
    as_in_a_new_process()
    wrapped = hooks.add_hook_to_module(_model("modernbert", "sdpa"), hooks.ModelHook())
    wrapped.set_attn_implementation("rfx")
    _assert_close(wrapped.forward(**inputs)[0], expected)


@torch.no_grad()
def test_the_cache_of_a_failed_call_on_packed_rows_is_refused_too():
    model = _model("llama")
    cache = transformers.DynamicCache(config=model.config)
    with model.norm.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(**_flattened()[0], use_cache=True, cache=cache)
    with pytest.raises(ValueError, match="cache was filled from rows with several sequences"):
        model(torch.tensor([[4]]), cache=cache)


def _gradient(model):
    def loss(weights, inputs):
        states = torch.func.functional_call(model, weights, (), inputs)[0]
        return (states.cos().sum(2) * inputs.get("attention_mask", 1)).sum()

    return lambda inputs: torch.func.grad(loss)(dict(model.named_parameters()), inputs)["embed_tokens.weight"]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_grad_and_vmap_of_torch_func(family):
    own, eager = _gradient(_model(family)), _gradient(_model(family, "eager"))
    packed, padded = _one_row()[0], {key: x[:, None] for key, x in _padded("right")[0].items()}
    for inputs in (packed, _padded()[0], {"input_ids": packed["input_ids"]}):
        _assert_close([own(inputs)], [eager(inputs)])
    tokens = torch.stack([packed["input_ids"], packed["input_ids"] + 1])
    _assert_close(*[torch.func.vmap(lambda ids, f=f: f(packed | {"input_ids": ids}))(tokens) for f in (own, eager)])
    with pytest.raises(ValueError, match="position_ids, which cannot be read under a vmap"):
        torch.func.vmap(own)(padded)
    del padded["position_ids"]
    _assert_close(*[torch.func.vmap(f)(padded) for f in (own, eager)])


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text", "bert"])
def test_the_default_device_does_not_matter(family):
    model = _model(family, use_cache=False)  # a sliding cache of transformers does go by the default device
    for make in (_one_row, _rows, _flattened, _padded):
        inputs = make()[0]
        expected = model(**inputs)[0]
        with torch.device("meta"):
            found = model(**(make()[0] if make in (_one_row, _rows) else inputs))[0]
        torch.testing.assert_close(found, expected)
    with torch.device("meta"):
        rfx_torch.assert_packing_safe(model)
