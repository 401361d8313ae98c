import math
import statistics

import numpy as np
import pytest

import rfx
from examples import ppo
from tests.support import modes

LENGTHS = [5, 0, 2]
VALID = np.arange(6) < np.array(LENGTHS)[:, None]
REWARDS, VALUES, OLD, NEW = np.where(VALID, np.random.default_rng(0).normal(size=(4, 3, 6)) / 3, np.nan).astype("f4")


def by_loops(gamma, lam):
    estimates = []
    for rewards, values, length in zip(REWARDS.tolist(), VALUES.tolist(), LENGTHS):
        own, total, following = [], 0, 0
        for t in reversed(range(length)):
            total, following = rewards[t] + gamma * following - values[t] + gamma * lam * total, values[t]
            own.insert(0, total)
        estimates += own
    whitened = [(each - statistics.mean(estimates)) / statistics.stdev(estimates) for each in estimates]
    ratios = [math.exp(new - old) for new, old in zip(NEW[VALID], OLD[VALID])]
    gains = [min(ratio * each, min(max(ratio, 0.8), 1.2) * each) for ratio, each in zip(ratios, whitened)]
    return whitened, statistics.mean(0.5 * each**2 - gain for each, gain in zip(estimates, gains))


@pytest.mark.parametrize("mode", modes.params([*modes.BY_BACKEND.values(), modes.JAX, modes.JAX_JIT]))
def test_one_function_gives_the_advantages_on_every_backend_padded_and_packed(mode):
    def run(lengths, *raws):
        dims = rfx.from_padded(raws[0], lengths).dims
        rewards, values, old, new = [rfx.convert_to_tensor(raw, dims=dims) for raw in raws]
        packing = rfx.Packing(dims, capacity=7)
        estimates, returns = ppo.advantages(rewards, values, axis=dims[1], gamma=0.9)
        packed, _ = ppo.advantages(packing.pack(rewards), packing.pack(values), axis=packing, gamma=0.9)
        loss = ppo.loss(new, values, {"log_probs": old, "advantages": estimates, "returns": returns})
        return packing.pack(estimates).raw_tensor, packed.raw_tensor, loss.raw_tensor

    (padded, packed, loss), (whitened, expected) = (
        mode.run(run, [LENGTHS, REWARDS, VALUES, OLD, NEW]),
        by_loops(0.9, 0.95),
    )
    np.testing.assert_allclose([padded, packed], [whitened] * 2, rtol=1e-4)
    assert loss == pytest.approx(expected, rel=1e-4)


def test_it_runs_as_a_script(capsys):
    ppo.main(["numpy", "torch"])
    assert capsys.readouterr().out.count("time=[3,1]") == 2
