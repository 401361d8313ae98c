"""Public names are a promise. Adding one changes this file on purpose; none is ever removed."""

import importlib

import pytest

import rfx

MODULES = {
    "rfx": """
        Backend Dim Packing Parts Tensor TensorDict data register_backend show_config testing
        convert_to_tensor from_attention_mask from_list from_padded range_over_dim sequence_mask
        clip_by_value gather masked_scatter masked_select pack_padded pad_packed
        cast combine logical_not maximum minimum where
        reduce_all reduce_any reduce_argmax reduce_logsumexp reduce_max reduce_mean reduce_min reduce_sum moments
        concat cumsum last log_softmax reverse_sequence scatter shift_left shift_right slice softmax
        apply attention merge_dims replace_dim split_dims
        conv_dim derive_dim pad window overlap_add repeat top_k sort reduce_argmin matmul stack split
        exp log sqrt rsqrt tanh sigmoid isfinite stop_gradient
        log_sigmoid logaddexp softplus split_batch to_attention_mask
    """,
    "rfx.testing": "assert_backends_agree assert_close assert_padding_invariant",
    "rfx_torch": """
        PackedTrainer compile data_loader for_lightning from_nested from_packed_sequence to_nested to_packed_sequence
        call ctc_loss assert_packing_safe block_mask register_attention transformers_inputs
    """,
    "rfx_jax": "grad jit value_and_grad",
    "rfx_tf": "dataset from_ragged function to_ragged",
}

CLASSES = {
    "Dim": "capacity dimension dyn_size_ext get_dim_value get_size_tensor name total",
    "Tensor": """
        copy_masked copy_transpose device dim dims dims_set dtype feature_dim name raw_tensor sparse_dim
        to to_list to_raw item shape unbind backward flatten is_nested unflatten
    """,
    "TensorDict": "get items keys meta pin_memory to values",
    "Packing": """
        coords cu_seqlens dim dims from_cu_seqlens from_position_ids get_cu_seqlens get_position_ids max_seqlen pack pad
        position_ids reduce from_segment_ids rows
    """,
    "Parts": "count index join",
    "Backend": """
        adopt arange argsort at_most broadcast_to cast check clamp concat convert cumsum decide device dtype
        elementwise empty fixed_shapes full gradients_enabled is_variable lend linear narrow nonzero on_device owns
        pad_lines pin_memory records_gradient reduce reshape scatter_rows shape size spread_rows stop_gradient
        take_rows threads to_device to_numpy tracing transpose view where function matmul order held_dtype
    """,
}


def public(thing):
    return sorted(name for name in dir(thing) if not name.startswith("_"))


@pytest.mark.parametrize("name", MODULES)
def test_a_module_exports_these_names_each_with_a_docstring(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(MODULES[name].split())
    assert [export for export in module.__all__ if not getattr(module, export).__doc__] == []


@pytest.mark.parametrize("name", ["rfx", "rfx_torch", "rfx_tf", "rfx_jax"])
def test_a_package_shows_nothing_but_its_exports(name):
    assert public(importlib.import_module(name)) == sorted(MODULES[name].split())


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_these_attributes(name):
    assert public(getattr(rfx, name)) == sorted(CLASSES[name].split())
