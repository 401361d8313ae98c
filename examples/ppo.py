"""PPO's advantages and loss as their formulas, the same on NumPy, torch, TensorFlow and JAX:

python examples/ppo.py numpy torch tf jax
"""

from __future__ import annotations

import sys

import rfx


def advantages(
    rewards: rfx.Tensor, values: rfx.Tensor, *, axis: rfx.Dim | rfx.Packing, gamma: float = 1.0, lam: float = 0.95
) -> tuple[rfx.Tensor, rfx.Tensor]:
    """Generalised advantages, whitened over the batch's tokens, and the returns. Each episode ends with its sequence.

    ``axis`` is the time Dim, or the Packing of packed rows.
    """
    deltas = rewards + gamma * rfx.shift_left(values, axis=axis, pad_value=0) - values
    estimates = rfx.cumsum(deltas, axis=axis, reverse=True, discount=gamma * lam)
    mean, variance = rfx.moments(estimates, axis=estimates.dims, correction=1)
    return (estimates - mean) * rfx.rsqrt(variance + 1e-8), estimates + values


def loss(log_probs: rfx.Tensor, values: rfx.Tensor, rollout: dict[str, rfx.Tensor], epsilon: float = 0.2) -> rfx.Tensor:
    """The clipped objective and the critic's error, as a mean over the tokens."""
    ratio, estimates = rfx.exp(log_probs - rollout["log_probs"]), rollout["advantages"]
    gain = rfx.minimum(ratio * estimates, rfx.clip_by_value(ratio, 1 - epsilon, 1 + epsilon) * estimates)
    return rfx.reduce_mean(0.5 * (values - rollout["returns"]) ** 2 - gain, axis=gain.dims)


def main(backends: list[str]) -> None:
    rewards = rfx.from_list([[0.0, 0.0, 1.0], [-1.0]])
    episodes = rfx.TensorDict({"rewards": rewards, "values": rewards * 0 + 0.5})
    for backend in backends:
        batch = episodes.to(backend)
        print(advantages(batch["rewards"], batch["values"], axis=batch["rewards"].dim("time"))[0])


if __name__ == "__main__":
    main(sys.argv[1:] or ["numpy"])
