"""examples/dpo.py and examples/grpo.py: their rewards rise, and their losses and gradients are TRL's."""

import copy
import random

import pytest
import torch

import rfx
from examples import dpo, grpo
from rfx.data import collate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("example, gain", [(dpo, 0.15), (grpo, 0.15)])
def test_the_reward_rises(example, gain):
    history = example.train(steps=25)
    assert min(history[-3:]) > max(history[:3]) + gain


def _models(example):
    """A model, a reference that differs from it, and copies of both with the usual attention."""
    torch.manual_seed(0)
    models = [example.tiny_model().eval() for _ in range(2)]
    with torch.no_grad():
        for weight in [weight for model in models for weight in model.parameters() if weight.ndim == 2]:
            weight *= 8
    copies = copy.deepcopy(models)
    for model in copies:
        model.set_attn_implementation("sdpa")
    return *models, *copies


def _for_trl(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(11)}, "10"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="10", pad_token="10")
    settings = {"use_cpu": True, "bf16": False, "report_to": "none"}
    return tokenizer, {"output_dir": str(tmp_path), **settings}


def _assert_same_gradients(ours, theirs):
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad, rtol=1e-3, atol=1e-5)
    assert max(weight.grad.abs().max() for weight in ours.parameters()) > 0.01


def test_the_loss_of_dpo_is_that_of_trl(tmp_path):
    import datasets
    import trl

    (model, reference, their_model, their_reference), (tokenizer, settings) = _models(dpo), _for_trl(tmp_path)
    draw = random.Random(0)
    pairs = [dpo.pair(draw) for _ in range(6)]
    loss = dpo.loss(*dpo.rewards(model, reference, collate(pairs).to("torch")))
    loss.backward()

    texts = datasets.Dataset.from_list([dict.fromkeys(pairs[0], "1")])
    config = trl.DPOConfig(beta=0.1, **settings)
    trainer = trl.DPOTrainer(their_model, their_reference, config, train_dataset=texts, processing_class=tokenizer)
    inputs = trainer.data_collator([{f"{key}_ids": ids for key, ids in pair.items()} for pair in pairs])
    expected = trainer.compute_loss(their_model, inputs)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5) and abs(loss.item() - 0.693) > 0.01
    _assert_same_gradients(model, their_model)


def test_the_advantages_and_the_loss_of_grpo_are_those_of_trl(tmp_path):
    import datasets
    import trl

    (model, reference, their_model, _), (tokenizer, settings) = _models(grpo), _for_trl(tmp_path)

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    sizes = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 9}
    config = trl.GRPOConfig(loss_type="grpo", epsilon=0.2, **sizes, **settings)
    rows = [{"prompt": text} for text in "123" for _ in range(4)]
    texts = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(their_model, reward, config, train_dataset=texts, processing_class=tokenizer)
    their_model.train()
    inputs = trainer._generate_and_score_completions(rows)
    inputs["prompt_ids"], inputs["prompt_mask"] = rfx.to_attention_mask(
        rfx.from_list([list(range(1 + number // 4 * 2)) for number in range(12)]).to("torch"), side="left"
    )

    prompts = rfx.from_attention_mask(inputs["prompt_ids"], inputs["prompt_mask"], time_name="prompt")
    completions = rfx.from_attention_mask(inputs["completion_ids"], inputs["completion_mask"], batch=prompts.dims[0])
    rewards = rfx.convert_to_tensor(torch.tensor(reward(completions.to_list())), dims=prompts.dims[:1])
    batch = {"prompts": prompts, "completions": completions, "advantages": grpo.advantages(rewards, 4)}
    torch.testing.assert_close(batch["advantages"].raw_tensor, inputs["advantages"])
    assert len(set(map(len, completions.to_list()))) > 2

    with torch.no_grad():
        noise = rfx.convert_to_tensor(torch.randn(completions.shape) * 0.3, dims=completions.dims)
        batch |= {"old": grpo.log_probs(model, batch) + noise, "reference": grpo.log_probs(reference, batch)}
    loss = grpo.accumulate(model, batch, tokens=20)
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.04, 1  # given earlier, it would load a reference
    trainer.args.use_bias_correction_kl = False
    inputs["old_per_token_logps"], inputs["ref_per_token_logps"] = [
        batch[key].copy_masked(0).raw_tensor for key in ("old", "reference")
    ]
    expected = trainer.compute_loss(their_model, inputs)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    _assert_same_gradients(model, their_model)
