"""Token routing: each expert computes only the tokens that chose it, and the other tokens pass unchanged.

python examples/routing.py
"""

from __future__ import annotations

import torch
from torch import nn

import rfx


class Mixture(nn.Module):
    def __init__(self, size: int, count: int) -> None:
        super().__init__()
        self.routes = rfx.Dim(count + 1, name="route")  # the last route skips all experts
        self.router = nn.Linear(size, count + 1)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(size, size), nn.Tanh()) for _ in range(count))

    def forward(self, x: rfx.Tensor) -> tuple[rfx.Tensor, list[int]]:
        """``[batch, time, feature]`` in and out, and how many tokens each expert got."""
        batch, time, feature = x.dims
        gates = rfx.softmax(rfx.apply(self.router, x, in_dims=[feature], out_dims=[self.routes]), axis=self.routes)
        choice, gate = rfx.reduce_argmax(gates, axis=self.routes), rfx.reduce_max(gates, axis=self.routes)
        y, loads = x, []
        for number, expert in enumerate(self.experts):
            mask = choice == number
            picked, tokens = rfx.masked_select({"x": x, "gate": gate}, mask=mask, dims=[batch, time])
            computed = rfx.apply(expert, picked["x"], in_dims=[feature], out_dims=[feature]) * picked["gate"]
            y = rfx.masked_scatter(computed, y, mask=mask, dims=[batch, time], in_dim=tokens)
            loads.append(tokens.get_dim_value())
        return y, loads


def main() -> None:
    torch.manual_seed(0)
    model = Mixture(size=4, count=3)
    model.router.bias.data = torch.tensor([0.0, -100.0, 0.0, 0.0])  # no token chooses expert 1
    y, loads = model(rfx.from_list([torch.randn(length, 4) for length in [9, 0, 5]]))
    rfx.reduce_sum(y, axis=y.dims).raw_tensor.backward()
    for number, (expert, load) in enumerate(zip(model.experts, loads)):
        gradient = nn.utils.get_total_norm([weight.grad for weight in expert.parameters()])
        print(f"expert {number}: {load} tokens, gradient norm {gradient:.2f}")


if __name__ == "__main__":
    main()
