"""A Llama's forward and backward pass on one packed row, with attn_implementation="rfx" and with "sdpa".

OMP_NUM_THREADS=1 python -m benchmarks.long_rows
"""

import argparse
import time

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import rfx_torch
from rfx.data import collate

RIVALS = ("sdpa", "rfx")
HEAD = 64


def llama(width: int, layers: int, vocabulary: int):
    heads = width // HEAD
    config = AutoConfig.for_model(
        "llama",
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 8 // 3 // HEAD * HEAD,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=next((heads // group for group in (2, 3) if heads % group == 0), heads),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).train()


def row(length: int, vocabulary: int, seed: int = 0) -> dict:
    """Log-normal lengths with a median of 200 tokens, as in instruction data. The last sample is cut to fit."""
    random, samples = np.random.default_rng(seed), []
    while length:
        ids = random.integers(vocabulary, size=min(int(random.lognormal(np.log(200), 0.8)) + 2, length))
        samples.append({"input_ids": ids, "labels": ids})
        length -= len(ids)
    return rfx_torch.transformers_inputs(collate(samples))


def step(model, rival: str, inputs: dict) -> tuple[float, torch.Tensor]:
    """The process's CPU time, and the gradient."""
    model.set_attn_implementation(rival)
    start = time.process_time()
    gradients = torch.autograd.grad(model(**inputs).loss, list(model.parameters()))
    return time.process_time() - start, torch.cat([each.flatten() for each in gradients])


def saved_bytes(model, rival: str, inputs: dict) -> int:
    """What the forward pass keeps for the backward pass, without the weights."""
    model.set_attn_implementation(rival)
    kept = {}

    def note(raw):  # keeps the array alive, so that its address is not used again
        kept[raw.untyped_storage().data_ptr()] = raw.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        model(**inputs)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"width": 256, "layers": 2, "vocabulary": 4096, "length": 4096, "rows": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--memory", type=int, nargs="*", default=[1024, 2048, 4096, 8192], help="lengths of rows")
    args = parser.parse_args()
    rfx_torch.register_attention()
    model = llama(args.width, args.layers, args.vocabulary)
    print(f"Llama of width {args.width}, {args.layers} layers, {model.num_parameters() / 1e6:.1f}M parameters, float32")

    for rival in RIVALS:
        step(model, rival, row(256, args.vocabulary))
    totals = dict.fromkeys(RIVALS, 0.0)
    for index in range(args.rows):
        inputs, seconds, gradients = row(args.length, args.vocabulary, index), {}, {}
        for rival in RIVALS[:: -1 if index % 2 else 1]:
            seconds[rival], gradients[rival] = step(model, rival, inputs)
            totals[rival] += seconds[rival]
        if not (gradients["rfx"] - gradients["sdpa"]).norm() <= 1e-4 * gradients["sdpa"].norm():
            raise AssertionError("The gradients differ.")
        samples = f"{len(inputs['cu_seq_lens_q']) - 1} samples of up to {inputs['max_length_q']} tokens"
        print(f"{samples}: {seconds['sdpa']:.2f} s with sdpa, {seconds['rfx']:.2f} s with rfx")
    print(f"On {args.rows} rows of {args.length}, rfx is {totals['sdpa'] / totals['rfx']:.2f}x as fast as sdpa")

    for length in args.memory:
        sdpa, ours = [saved_bytes(model, rival, row(length, args.vocabulary)) / 2**20 for rival in RIVALS]
        print(f"A row of {length} keeps {sdpa:.0f} MiB for the backward pass with sdpa, and {ours:.0f} MiB with rfx")


if __name__ == "__main__":
    main()
