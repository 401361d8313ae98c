import re

import pytest
import torch

import rfx
from examples.transducer import BLANK, Transducer, main


def node_by_node(model, frames, labels):
    pairs = list(zip([BLANK, *labels], [*labels, BLANK]))
    nodes = [model.joint(frame + model.predictor.weight[seen])[target] for frame in frames for seen, target in pairs]
    return -sum(nodes, torch.zeros(()))


@pytest.mark.parametrize("version", ["packed", "padded"])
def test_loss_and_gradients_are_those_of_a_loop_over_the_nodes(version):
    torch.manual_seed(0)
    model, labels = Transducer(vocab_size=5, hidden_size=3), [[1, 4], [], [2], [3, 3, 1]]
    frames = [torch.randn(n, 3, requires_grad=True) for n in [4, 2, 0, 1]]
    encoded = rfx.from_list(frames)
    padded = rfx.from_list([torch.tensor(row).long() for row in labels], batch=encoded.dims[0], time_name="labels")
    got = getattr(model, version)(encoded, padded)
    expected = torch.stack([node_by_node(model, *pair) for pair in zip(frames, labels)])
    torch.testing.assert_close(got, expected)
    leaves = [*frames, *model.parameters()]
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), leaves, materialize_grads=True) for y in (got, expected)])


def test_both_versions_report_one_loss_and_their_memory(capsys):
    main(size=3, frames=40)
    padded, packed = re.findall(r"loss ([\d.]+), peak memory \d+ MiB", capsys.readouterr().out)
    assert float(padded) == pytest.approx(float(packed), abs=0.11)
