"""Runs of the real trainers on tiny models. Each returns the samples of each step, by the epoch that they report.

Under torchrun, `python -m tests.data.trainers FOLDER` runs them all, and writes what each rank saw.
"""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import accelerate
import lightning
import torch
import transformers

from rfx.data import Batcher, Shard, Source, collate
from rfx_torch import data_loader

LENGTHS = [1 + index * 7 % 13 for index in range(40)]
SAMPLES = [{"x": [float(n)] * length, "n": n} for n, length in enumerate(LENGTHS)]
EPOCHS = 4


def as_dict(samples):
    batch = collate(samples).to("torch")
    return {"x": batch["x"].raw_tensor.float(), "n": batch["n"].raw_tensor, "epoch": torch.tensor(batch.meta["epoch"])}


def pipeline(lengths=LENGTHS, shard=False):
    batches = Batcher(Source(SAMPLES, shuffle=True, seed=7, lengths=lengths), batch_size=30)
    if shard:
        return Shard(batches, rank=int(os.environ["RANK"]), world_size=2, drop_remainder=False)
    return batches


def loader(lengths=LENGTHS, shard=False, **options):
    return data_loader(pipeline(lengths, shard), collate_fn=as_dict, **options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), defaultdict(list)

    def forward(self, x, n, epoch):
        self.seen[int(epoch)].append(n.tolist())
        return {"loss": (self.weight * x).sum() * 1e-4}


def with_trainer(batches, folder, *, prepared=False, resume=None, **options):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(batches) if prepared else batches

    options = {"num_train_epochs": EPOCHS, "save_steps": 5, "use_cpu": True, "disable_tqdm": True, **options}
    trainer = Trainer(model := Model(), transformers.TrainingArguments(str(folder), report_to="none", **options))
    trainer.train(resume_from_checkpoint=resume and str(Path(folder) / f"checkpoint-{resume}"))
    assert trainer.state.global_step == trainer.state.max_steps
    return dict(model.seen)


def with_accelerate(batches, *, epoch=0, skip=0):
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    batches = accelerator.prepare(batches)
    if epoch:
        batches.set_epoch(epoch)
    for number in range(epoch, EPOCHS):
        steps = accelerator.skip_first_batches(batches, skip) if skip and number == epoch else batches
        if skip:
            steps.set_epoch(number)
        assert len(steps) == len([model(**batch) for batch in steps])
    return dict(model.seen)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        return batch["x"].sum()

    def predict_step(self, batch):
        return batch["n"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, **quiet, **options)


def with_lightning(batches, folder, *, resume=None, validation=None, **options):
    """Saves after every step as `step-N`, and after every epoch as `epoch-N`. `batches` may be a function."""
    common = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False, "enable_version_counter": False}
    savers = [
        lightning.pytorch.callbacks.ModelCheckpoint(filename="step-{step}", every_n_train_steps=1, **common),
        lightning.pytorch.callbacks.ModelCheckpoint(filename="epoch-{epoch}", every_n_epochs=1, **common),
    ]
    trainer = lightning_trainer(callbacks=[] if resume else savers, enable_checkpointing=not resume, **options)
    module = Module()
    if callable(batches):  # Lightning rebuilds a loader that is made inside its hook in another way
        module.train_dataloader, batches = batches, None
    trainer.fit(module, batches, validation, ckpt_path=resume and Path(folder) / f"{resume}.ckpt")
    return dict(module.model.seen)


def main(folder):
    def both(name, run, resumed):
        seen[name], path = {}, folder / name
        seen[name]["whole"] = run(path)
        torch.distributed.barrier()
        seen[name]["resumed"] = run(path, **resumed)

    seen, ddp = {}, {"devices": 2, "strategy": "ddp"}
    for shard in (False, True):

        def trainer(path, shard=shard, **options):
            return with_trainer(loader(shard=shard), path, prepared=True, ddp_backend="gloo", **options)

        def by_lightning(path, shard=shard, **options):
            return with_lightning(loader(shard=True) if shard else lambda: loader(), path, **ddp, **options)

        def by_accelerate(_, shard=shard, **options):
            return with_accelerate(loader(shard=shard), **options)

        both(f"prepared trainer, shard={shard}", trainer, {"resume": 10})
        both(f"lightning, shard={shard}", by_lightning, {"resume": "step-10"})
        both(f"accelerate, shard={shard}", by_accelerate, {"epoch": 1, "skip": 2})
    both("trainer", lambda path, **kw: with_trainer(loader(shard=True), path, ddp_backend="gloo", **kw), {"resume": 10})
    both(
        "lightning without lengths",
        lambda path, **options: with_lightning(loader(None, True, stateful=True), path, **ddp, **options),
        {"resume": "step-10"},
    )
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
