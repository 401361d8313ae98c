import functools

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers

import rfx
from rfx.data import Batcher, RowPacker, Shard, Source, collate, collate_rows
from rfx_torch import transformers_inputs
from tests.rfx_torch.tiny_models import CAUSAL, HOLD, tiny

TOKENS = [[5, 6, 7], [], [8], [9, 10, 11, 12], [13], [14, 15]]
SAMPLES = [{"input_ids": ids, "labels": [-100 if token == 10 else token for token in ids]} for ids in TOKENS]
LAYOUTS = {"one row": collate, "rows": lambda samples: collate_rows(samples, length=5, rows=4)}


def lists(inputs):
    return {key: x.tolist() if isinstance(x, torch.Tensor) else x for key, x in inputs.items()}


def test_a_padded_batch_becomes_one_row():
    inputs = transformers_inputs(collate(SAMPLES, pad_value=63, pad_to_multiple={"labels": 8}))
    assert lists(inputs) == {
        "input_ids": [[5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]],
        "labels": [[-100, 6, 7, -100, -100, -100, 11, 12, -100, -100, 15]],
        "position_ids": [[0, 1, 2, 0, 0, 1, 2, 3, 0, 0, 1]],
        "seq_idx": [[0, 0, 0, 1, 2, 2, 2, 2, 3, 4, 4]],
        "cu_seq_lens_q": [0, 3, 4, 8, 9, 11],
        "cu_seq_lens_k": [0, 3, 4, 8, 9, 11],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }
    kinds = [getattr(x, "dtype", type(x)) for x in inputs.values()]
    assert kinds == [torch.int64] * 3 + [torch.int32] * 3 + [int, int, bool]


@pytest.mark.parametrize("pad_value, token, kind", [(3, 3, 0), (-100, 0, 0)])
def test_rows_stay_rows_and_their_tail_is_ignored(pad_value, token, kind):
    samples = [{"input_ids": ids, "labels": ids, "token_type_ids": [1] * len(ids)} for ids in ([5, 6], [7, 8], [9, 4])]
    batch = collate_rows(samples, length=5, pad_value=pad_value).to("torch")
    before = {key: x.to_list() for key, x in batch.items()}
    assert lists(transformers_inputs(batch, position_ids_start=2)) == {
        "input_ids": [[5, 6, 7, 8, token], [9, 4, token, token, token]],
        "token_type_ids": [[1, 1, 1, 1, kind], [1, 1, kind, kind, kind]],
        "labels": [[-100, 6, -100, 8, -100], [-100, 4, -100, -100, -100]],
        "position_ids": [[2, 3, 2, 3, 2], [2, 3, 2, 2, 2]],
        "seq_idx": [[0, 0, 1, 1, 2], [3, 3, 4, 4, 4]],
        "cu_seq_lens_q": [0, 2, 4, 5, 7, 10],
        "cu_seq_lens_k": [0, 2, 4, 5, 7, 10],
        "max_length_q": 3,
        "max_length_k": 3,
        "use_cache": False,
    }
    assert {key: x.to_list() for key, x in batch.items()} == before


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32"])
def test_any_integer_dtype_backend_and_axis_order_gives_the_same(layout, dtype):
    expected = lists(transformers_inputs(LAYOUTS[layout]([{"input_ids": ids, "labels": ids} for ids in TOKENS])))
    batch = LAYOUTS[layout]([dict.fromkeys(["input_ids", "labels"], np.array(ids, dtype)) for ids in TOKENS])
    transposed = {**batch, "labels": batch["labels"].copy_transpose(batch["labels"].dims[::-1])}
    assert [lists(transformers_inputs(each)) for each in (batch, batch.to("torch"), transposed)] == [expected] * 3


def test_a_tokenizers_output_is_taken_with_or_without_padding():
    expected = lists(transformers_inputs(collate([{"input_ids": [7]}, {"input_ids": [8, 9]}])))
    padded = {"input_ids": torch.tensor([[0, 7], [8, 9]]), "attention_mask": torch.tensor([[0, 1], [1, 1]])}
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids), "segment_ids": [0, 1]} for ids in ([7], [8, 9])]
    assert lists(transformers_inputs(rfx.from_attention_mask(padded, padded["attention_mask"]))) == expected
    assert lists(transformers_inputs(collate(samples), ignore=["segment_ids"])) == expected
    assert "labels" not in expected


def loss_and_gradients(model, inputs):
    loss = model(**inputs).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "family, attention", [(family, name) for family in HOLD for name in ("eager", "sdpa")] + [("llama", "by_offsets")]
)
def test_loss_and_gradients_equal_those_of_the_padded_batch(family, attention, layout):
    auto = transformers.AutoModelForCausalLM if family in CAUSAL else transformers.AutoModelForMaskedLM
    samples = [{**sample, "labels": [-100, *sample["labels"][1:]]} for sample in SAMPLES if sample["labels"]]
    padded = {key: x.raw_tensor for key, x in collate(samples, pad_value={"labels": -100}).to("torch").items()}
    expected = loss_and_gradients(tiny(family, auto), padded | {"attention_mask": padded["input_ids"] != 0})

    inputs = transformers_inputs(LAYOUTS[layout](SAMPLES), position_ids_start=2 if family == "xlm-roberta" else 0)
    actual = loss_and_gradients(tiny(family, auto, attn_implementation=attention), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def test_a_tail_may_be_longer_than_the_models_positions():
    model = tiny("gpt2")
    losses = [
        model(**transformers_inputs(batch)).loss for batch in (collate_rows(SAMPLES, length=99), collate(SAMPLES))
    ]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("collate_fn", [*LAYOUTS.values(), lambda samples: collate_rows(samples, length=5)])
def test_a_rank_with_an_empty_batch_can_take_its_step(collate_fn):
    (empty,) = Shard(Batcher(Source(SAMPLES[:1]), max_seqs=1), rank=1, world_size=2, drop_remainder=False)
    loss, gradients = loss_and_gradients(
        tiny("llama"), transformers_inputs(collate_fn(empty)) | {"num_items_in_batch": 3}
    )
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    "batch, error, message",
    [
        (SAMPLES, TypeError, "expected a batch of rfx Tensors, got a list"),
        ({"input_ids": torch.ones(1, 2)}, TypeError, "expected a batch of rfx Tensors.*from_attention_mask"),
        (collate([{"tokens": [1]}]), ValueError, r"the batch has no 'input_ids', only \['tokens'\]"),
        (collate([{"input_ids": [1.5]}]), TypeError, "'input_ids' has the dtype float64"),
        (collate([{"input_ids": [1], "labels": 1}]), ValueError, r"'labels' has the Dims \['batch'\]"),
        (collate_rows([{"input_ids": [1], "labels": 1}], length=2), ValueError, "'labels' is in the batch's .meta"),
        (
            collate([{"input_ids": [1, 2], "labels": [1]}, {"input_ids": [1], "labels": [1, 2]}]),
            ValueError,
            r"'labels' has the lengths \[1, 2\], but 'input_ids' has \[2, 1\]",
        ),
        (collate([{"input_ids": [1, 0], "attention_mask": [1, 0]}]), ValueError, "the attention_mask has a 0"),
        (collate([{"input_ids": [1, 2], "position_ids": [0, 0]}]), ValueError, "the batch has position_ids that"),
        (collate([{"input_ids": [1, 2], "attention_mask": [1, 2]}]), ValueError, "the attention_mask .* than 1"),
        (collate([{"input_ids": [1], "completion_mask": [0.5]}]), ValueError, "'completion_mask' holds a value other"),
        (
            collate([{"input_ids": [1], "completion_mask": [1]}], meta_keys=["completion_mask"]),
            ValueError,
            "'completion_mask' is in the batch's .meta",
        ),
        (collate([{"input_ids": [1, 2], "seq_lengths": [1, 2]}]), ValueError, r"the 'seq_lengths' are \[\[1, 2\]\]"),
        (collate([{"input_ids": [1, 2], "seq_lengths": [3, -1]}]), ValueError, "the 'seq_lengths' are"),
        (collate_rows([{"input_ids": [1], "seq_lengths": [1]}], length=2), ValueError, "'seq_lengths' lies in the"),
        (collate([{"input_ids": [1], "pixel_values": "a.png"}]), TypeError, "a sample's 'pixel_values' is a str"),
        (collate([{"input_ids": [1], "pixel_values": np.ones((4, 9))}]), ValueError, "the 'pixel_values' have the"),
    ],
)
def test_a_batch_that_would_train_on_something_else_is_refused(batch, error, message):
    with pytest.raises(error, match=f"transformers_inputs: {message}"):
        transformers_inputs(batch)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize("kind", [int, bool, float])
def test_a_mask_for_the_loss_shapes_the_labels(kind, key, layout):
    def labels(**more):
        masked = [{"input_ids": [5, 6, 7], key: [0, 0, 1]}, {"input_ids": [8, 9], key: [1, 1]}]
        samples = [
            sample | {key: list(map(kind, sample[key]))} | {name: each[index] for name, each in more.items()}
            for index, sample in enumerate(masked)
        ]
        inputs = transformers_inputs(layout(samples))
        assert key not in inputs and (inputs["labels"].flatten()[5:] == -100).all()
        return inputs["labels"].flatten()[:5].tolist()

    assert labels() == [-100, -100, 7, -100, 9]
    assert labels(labels=[[5, 6, 7], [8, -100]]) == [-100, -100, 7, -100, -100]


@pytest.mark.parametrize("meta_keys", [[], ["seq_lengths"]])
def test_seq_lengths_divide_a_sample_into_its_sequences(meta_keys):
    joined = [
        {"input_ids": [5, 6, 7, 8], "seq_lengths": [3, 0, 1]},
        {"input_ids": [], "seq_lengths": []},
        {"input_ids": [9, 10, 11, 12, 13, 14, 15], "seq_lengths": [4, 1, 2]},
    ]
    joined = [sample | {"labels": sample["input_ids"]} for sample in joined]
    expected = transformers_inputs(collate([{"input_ids": ids, "labels": ids} for ids in TOKENS]))
    assert lists(transformers_inputs(collate(joined, meta_keys=meta_keys))) == lists(expected)


def test_seq_lengths_follow_their_samples_into_the_rows():
    placed = [([5, 6, 7], [1, 2], 1), ([8, 9, 10], [2, 1], 0), ([11], [1], 1)]
    samples = [{"input_ids": ids, "seq_lengths": lengths, "row_idx": row} for ids, lengths, row in placed]
    inputs = lists(transformers_inputs(collate_rows(samples, length=5, meta_keys=["seq_lengths"])))
    assert inputs["position_ids"] == [[0, 1, 0, 0, 0], [0, 0, 1, 0, 0]]
    assert inputs["cu_seq_lens_q"] == [0, 2, 3, 5, 6, 8, 9, 10]


@pytest.mark.parametrize("layout", ["one row", "rows"])
def test_llava_gets_each_image_at_its_tokens(layout):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=4, patch_size=4, **sizes)
    text = transformers.LlamaConfig(vocab_size=64, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=63, image_seq_length=1)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    samples = [
        {"input_ids": ids, "pixel_values": torch.randn(ids.count(63), 3, 4, 4), "row_idx": row}
        for ids, row in [([63, 5, 63, 6], 1), ([7, 8], 0), ([63, 9], 0)]
    ]
    alone = [
        model(torch.tensor([each["input_ids"]]), each["pixel_values"] if len(each["pixel_values"]) else None).logits[0]
        for each in samples
    ]
    if layout == "rows":
        batch, alone = collate_rows(samples, length=4, meta_keys=["pixel_values"]), [*alone[1:], alone[0]]
    else:
        batch = collate(samples)
    torch.testing.assert_close(model(**transformers_inputs(batch)).logits.flatten(0, 1), torch.cat(alone))


def test_a_sample_may_hold_one_image_as_lists():
    images = torch.arange(24.0).view(2, 3, 2, 2)
    batch = collate([{"input_ids": [1], "pixel_values": image.tolist()} for image in images])
    torch.testing.assert_close(transformers_inputs(batch)["pixel_values"], images)


@pytest.mark.parametrize(
    "key, value, options",
    [
        ("loss_mask", [1, 0], {}),
        ("shift_labels", [6, -100], {}),
        ("seq_idx", [0, 1], {}),
        ("image_sizes", [[4, 4]], {"meta_keys": ["image_sizes"]}),
        ("segment_ids", [1, 2], {"meta_keys": ["segment_ids"]}),
    ],
)
@pytest.mark.parametrize("layout", [collate, functools.partial(collate_rows, length=3)], ids=LAYOUTS)
def test_any_other_array_is_refused_unless_it_is_named(layout, key, value, options):
    batch = layout([{"input_ids": [5, 6], key: value}], **options)
    with pytest.raises(ValueError, match=rf"does not know what \['{key}'\] .* pass ignore=\['{key}'\]"):
        transformers_inputs(batch)
    expected = transformers_inputs(layout([{"input_ids": [5, 6]}]))
    assert lists(transformers_inputs(batch, ignore=[key])) == lists(expected)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_what_no_model_reads_needs_no_naming(layout):
    columns = {"text": "a", "words": ["a"], "id": 7, "score": 0.5}
    tokenizers = {"special_tokens_mask": [1, 0], "offset_mapping": [(0, 0), (0, 1)]}
    (samples,) = RowPacker(Source([{"input_ids": [5, 6], **columns, **tokenizers}]), length=5, overlong="split")
    assert lists(transformers_inputs(layout(samples))) == lists(transformers_inputs(layout([{"input_ids": [5, 6]}])))


@pytest.mark.parametrize(
    "key, plain, telling", [("position_ids", [0, 1, 2], [0, 1, 0]), ("attention_mask", [1, 1, 1], [1, 1, 2])]
)
@pytest.mark.parametrize("layout", [collate, functools.partial(collate_rows, length=3)], ids=LAYOUTS)
def test_a_samples_own_positions_and_mask_are_checked_in_meta_too(layout, key, plain, telling):
    def inputs(values):
        samples = [
            {"input_ids": [5, 6, 7], key: values, "row_idx": 1},
            {"input_ids": [8], key: plain[:1], "row_idx": 0},
        ]
        return transformers_inputs(layout(samples, meta_keys=[key]))

    assert inputs(plain)["position_ids"].sum() == 3
    with pytest.raises(ValueError, match=f"{key} .* 'seq_lengths'"):
        inputs(telling)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", ["bool", "uint16", "float16"])
def test_masks_may_have_any_dtype(dtype, layout):
    masks = {"attention_mask": np.ones(3, dtype), "completion_mask": np.array([0, 0, 1], dtype)}
    assert transformers_inputs(layout([{"input_ids": [5, 6, 7], **masks}]))["labels"][0, :3].tolist() == [-100, -100, 7]


IMAGE_FORMS = {
    "arrays in a list": list,
    "tensors in a list": lambda images: list(torch.tensor(images)),
    "bfloat16": lambda images: images.astype(ml_dtypes.bfloat16),
    "a reversed view": lambda images: images[..., ::-1].copy()[..., ::-1],
    "Arrow": lambda images: pa.array([images.tolist()])[0],
    "pandas": lambda images: pa.array([images.tolist()]).to_pandas()[0],
}


@pytest.mark.parametrize("form", IMAGE_FORMS.values(), ids=IMAGE_FORMS)
def test_images_in_meta_may_have_any_form_and_be_missing(form):
    images = np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2)
    samples = [{"input_ids": [1], "pixel_values": each} for each in (None, form(images))]
    inputs = transformers_inputs(collate_rows(samples, length=2, meta_keys=["pixel_values"]))
    assert inputs["pixel_values"].tolist() == images.tolist()


def test_an_encoders_first_labels_are_kept_or_asked_about():
    batch = collate_rows([{"input_ids": [5, 6], "labels": [1, 2]}, {"input_ids": [7], "labels": [0]}], length=4)
    with pytest.raises(ValueError, match="starts with a label that is not its token.* causal=False for an encoder"):
        transformers_inputs(batch)
    assert transformers_inputs(batch, causal=False)["labels"].tolist() == [[1, 2, 0, -100]]
    assert transformers_inputs(batch, causal=True)["labels"].tolist() == [[-100, 2, -100, -100]]


def test_rows_without_their_segment_ids_are_refused():
    batch = collate_rows([{"input_ids": [5]}, {"input_ids": [6, 7]}], length=4)
    with pytest.raises(ValueError, match="rows from collate_rows, which its 'segment_ids' divide"):
        transformers_inputs({"input_ids": batch["input_ids"]})
