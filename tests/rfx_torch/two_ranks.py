"""One rank of ``test_containers.py``: a model of Tensors, trained under each wrapper, against one process."""

import copy
import datetime
import sys

import rfx  # isort: skip  (before torch, which must make no difference)

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

RANKS, STEPS, WIDTH = 2, 3, 4


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / 2)

    def forward(self, x):
        assert x.raw_tensor.dtype == self.weight.dtype == getattr(torch, x.dtype)
        y = rfx.convert_to_tensor(x.copy_masked(0).raw_tensor @ self.weight, dims=x.dims)
        return rfx.tanh(y) + rfx.reduce_mean(x, axis=x.dim("time"))


class Model(torch.nn.Module):
    def __init__(self, returns, checkpoints=False, unused=False):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(), Block()])
        self.gain = torch.nn.Parameter(torch.ones(WIDTH))
        self.unused = Block() if unused else None
        self.returns, self.checkpoints = returns, checkpoints

    def forward(self, batch):
        x = batch["x"]
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        x = x * rfx.convert_to_tensor(self.gain, dims=x.dims[-1:])
        if self.returns == "meta":
            return rfx.TensorDict(meta={**batch.meta, "y": x})
        return rfx.TensorDict(y=x, meta=batch.meta) if self.returns == "batch" else x


def loss_of(model, step, rank):
    random = torch.Generator().manual_seed(step * RANKS + rank)
    x = rfx.from_padded(torch.randn(3, 5, WIDTH, generator=random), torch.tensor([5 - rank, step, 2]))
    y = model(rfx.TensorDict(x=x.copy_masked(float("nan")), meta={"step": step}))
    if isinstance(y, rfx.TensorDict):
        assert y.meta["step"] == step
        y = {**y, **y.meta}["y"]
    error = y - x  # so they still share their Dims
    return rfx.reduce_mean(error * error, axis=error.dims).raw_tensor


def gradients(model, ranks):
    """Of each step of training on the batches of these ranks."""
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)).backward()
        grads = [weight.grad for weight in model.parameters() if weight.grad is not None]
        found.append([grad.full_tensor() if isinstance(grad, DTensor) else grad.clone() for grad in grads])
        optimizer.step()
    return found


def main(rank, store):
    distributed.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=120)
    )
    mesh = init_device_mesh("cpu", (RANKS,))

    def sharded(model, blocks=True, **policy):
        for module in [*(model.blocks if blocks else []), model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**policy))
        return model

    mixed = dict(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.float32)
    setups = {
        "DDP": (DistributedDataParallel, {}),
        "DDP, static": (lambda model: DistributedDataParallel(model, static_graph=True), {}),
        "DDP, unused": (lambda model: DistributedDataParallel(model, find_unused_parameters=True), {"unused": True}),
        "FSDP, root": (lambda model: sharded(model, blocks=False), {}),
        "FSDP, blocks": (sharded, {}),
        "FSDP, checkpoints": (sharded, {"checkpoints": True}),
        "FSDP, mixed": (lambda model: sharded(model, **mixed), {}),
    }
    for name, (wrap, options) in setups.items():
        for returns in ("tensor", "batch", "meta"):
            torch.manual_seed(0)
            model = Model(returns, **options)
            wanted, found = gradients(copy.deepcopy(model), range(RANKS)), gradients(wrap(model), [rank])
            tolerance = 0.05 if "mixed" in name else 1e-5
            torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
            print("trained:", name, returns, flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
