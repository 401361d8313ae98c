"""What the tests of torch's modes share."""

import torch

from tests.compiled import table

WIDTH = table.BATCHES[0]["x"].shape[1]
INDUCTOR_CASES = table.slow_cases("inductor", ["pack_and_pad", "select_in_each_sequence", "gather", "clip"])


class Module(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *raws):
        return self.fn(*raws)


def dynamic_axes(raw):
    """The batch and time axes of an array of the first batch."""
    return [0, 1] if raw.shape[1:2] == (WIDTH,) else [0]


def dynamic_shapes(raws):
    return (tuple(dict.fromkeys(dynamic_axes(raw), torch.export.Dim.DYNAMIC) for raw in raws),)


def inductor(fn, raws):
    """Compiled by the first call, with batch and time dynamic. Compiling again is an error."""
    torch.compiler.reset()
    compiled, axes, stances = torch.compile(fn, fullgraph=True), [dynamic_axes(raw) for raw in raws], ["default"]

    def run(*raws):
        for raw, dynamic in zip(raws, axes):
            torch._dynamo.mark_dynamic(raw, dynamic)
        with torch.compiler.set_stance(stances.pop() if stances else "fail_on_recompile"):
            return compiled(*raws)

    return run
