"""Runs of the real trainers on a tiny model, which notes the samples that it is given.

A run takes a function that makes a loader, and a folder. It trains for `EPOCHS`, and saves after every step. With
`resume=k` it goes on from what step k saved. Under torchrun, `python -m tests.data.trainers FOLDER` does the runs for
two ranks, and writes what each rank saw.
"""

import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from tqdm import tqdm

from rfx.data import Batcher, Shard, Source, collate
from rfx_torch import data_loader, for_lightning

LENGTHS = [1 + index * 7 % 13 for index in range(41)]
SAMPLES = [{"x": [float(n)] * length, "n": n} for n, length in enumerate(LENGTHS)]
EPOCHS = 3


def rank():
    return int(os.environ.get("RANK", 0))


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def as_dict(samples):
    batch = collate(samples).to("torch")
    numbers = batch["n"].raw_tensor
    return {
        "x": batch["x"].raw_tensor.float(),
        "labels": numbers,
        "epoch": torch.full_like(numbers, samples[0]["epoch"]),
    }


def pipeline(*, lengths=LENGTHS, shard=False, shuffle=True, **limits):
    batches = Batcher(Source(SAMPLES, shuffle=shuffle, seed=7, lengths=lengths), **limits or {"batch_size": 30})
    return Shard(batches, rank=rank(), world_size=ranks()) if shard else batches


def loader(*, lengths=LENGTHS, shard=False, shuffle=True, **options):
    return data_loader(pipeline(lengths=lengths, shard=shard, shuffle=shuffle), collate_fn=as_dict, **options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        #: [epoch, samples] for each step, and the samples of the latest evaluation.
        self.steps, self.evaluated = [], []

    def forward(self, x, labels, epoch):
        if self.training:
            self.steps.append([int(epoch[0]), labels.tolist()])
        else:
            self.evaluated += labels.tolist()
        return {"loss": (self.weight * x).sum() * 1e-4, "logits": labels.float()}

    def evaluate(self, batches):
        self.eval()
        for batch in batches:
            self(**batch)
        return self


class Proxy:
    """Passes everything on, as wrappers that time or prefetch do."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        yield from self.inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def loop_with_states(batches, wrap, folder, resume, *, set_epoch=False):
    model, path = Model(), str(folder / f"rank{rank()}-{{}}.pt")
    folder.mkdir(exist_ok=True)
    if resume:
        batches.load_state_dict(torch.load(path.format(resume)))
    first, wrapped = batches.epoch, wrap(batches)
    if resume:  # a look at one batch must change nothing. Finding none is the pass over the epoch's empty rest.
        first += next(iter(wrapped), None) is None
    for epoch in range(first, EPOCHS + 1):
        if set_epoch:
            batches.set_epoch(epoch)
        for batch in wrapped:
            model(**batch)
            if not resume:
                torch.save(batches.state_dict(), path.format(len(model.steps)))
    return model


def plain(make, folder, resume=None):
    model = loop_with_states(make(), partial(tqdm, disable=True), folder, resume, set_epoch=ranks() > 1)
    return model.evaluate(make(shuffle=False))


def plain_by_skipping(make, folder, resume=None):
    batches, model = make(), Model()
    first, skip = divmod(resume or 0, len(batches))
    for epoch in range(first, EPOCHS):
        batches.set_epoch(epoch + 1)
        steps = accelerate.skip_first_batches(batches, skip) if skip and epoch == first else batches
        assert len(steps) == len([model(**batch) for batch in steps])
    return model.evaluate(make(shuffle=False))


def with_fabric(make, folder, resume=None):
    fabric = lightning.Fabric(accelerator="cpu", devices=ranks(), strategy="ddp" if ranks() > 1 else "auto")
    fabric.launch()
    model = loop_with_states(make(), fabric.setup_dataloaders, folder, resume)
    return model.evaluate(fabric.setup_dataloaders(make(shuffle=False)))


def with_accelerate(make, folder, resume=None):
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    batches = accelerator.prepare(make())
    first, skip = divmod(resume or 0, len(batches))
    for epoch in range(first, EPOCHS):
        if resume:
            batches.set_epoch(epoch)
        steps = accelerator.skip_first_batches(batches, skip) if skip and epoch == first else batches
        assert len(steps) == len([model(**batch) for batch in steps])
    evaluation = accelerator.prepare(make(shuffle=False))
    gathered = [n for batch in evaluation for n in accelerator.gather_for_metrics(batch["labels"]).tolist()]
    assert gathered == list(range(len(SAMPLES)))
    return model.evaluate(accelerator.prepare(make(shuffle=False)))


def with_accelerates_states(make, folder, resume=None, *, set_epoch=True):
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator, model = accelerate.Accelerator(cpu=True, dataloader_config=config), Model()
    batches = accelerator.prepare(make())
    first = (resume or 0) // len(batches)
    if resume:
        accelerator.load_state(folder / str(resume))
        if set_epoch:
            batches.set_epoch(first)
    for _ in range(first, EPOCHS):
        for batch in batches:
            model(**batch)
            if not resume:
                accelerator.save_state(folder / str(len(model.steps)))
    return model.evaluate(accelerator.prepare(make(shuffle=False)))


class OwnEpochs(transformers.Trainer):
    """A subclass that sets the epoch itself, as those with an epoch loop of their own do."""

    def _run_epoch(self, *, epoch, train_dataloader, **more):
        train_dataloader.set_epoch(epoch)
        return super()._run_epoch(epoch=epoch, train_dataloader=train_dataloader, **more)


class SkipsInside(OwnEpochs):
    """For a wrapper around a prepared loader."""

    def get_resumed_dataloader(self, dataloader, num_batches):
        return Proxy(super().get_resumed_dataloader(dataloader.inner, num_batches))


def with_trainer(make, folder, resume=None, *, prepared=False, wrap=None, base=transformers.Trainer, **options):
    class Trainer(base):
        def get_train_dataloader(self):
            batches = self.accelerator.prepare(make()) if prepared else make()
            return wrap(batches) if wrap else batches

        def get_eval_dataloader(self, _):
            return self.accelerator.prepare(make(shuffle=False, lengths=LENGTHS))

    def metrics(prediction):
        assert prediction.predictions.tolist() == prediction.label_ids.tolist() == list(range(len(SAMPLES)))
        return {"count": len(prediction.label_ids)}

    options = {"num_train_epochs": EPOCHS, "save_steps": 1, "use_cpu": True, "disable_tqdm": True, **options}
    options |= {"ddp_backend": "gloo"} if ranks() > 1 else {}
    options |= {"save_strategy": "no"} if resume else {}
    arguments = transformers.TrainingArguments(str(folder), report_to="none", **options)
    trainer = Trainer(model := Model(), arguments, compute_metrics=metrics)
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{resume}"))
    assert trainer.state.global_step == trainer.state.max_steps
    assert trainer.evaluate(SAMPLES)["eval_count"] == len(SAMPLES)
    return model


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def on_validation_start(self):
        self.model.evaluated = []

    def validation_step(self, batch):
        self.log("loss", self.model(**batch)["loss"], batch_size=len(batch["labels"]))

    def predict_step(self, batch):
        return batch["labels"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"devices": ranks(), "strategy": "ddp" if ranks() > 1 else "auto", **options}
    return lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, **quiet, **options)


def with_lightning(make, folder, resume=None, *, wrap=None, hook=None, same=False, adapter=False, inside=False, **more):
    """It also saves after each validation, as `validated-STEP`, and at the end of each epoch, as `ended-STEP`."""

    class Saver(lightning.pytorch.callbacks.Checkpoint):
        def save(self, trainer, name):
            if not resume and not trainer.sanity_checking:
                trainer.save_checkpoint(folder / f"{name}{trainer.global_step}.ckpt")

        def on_train_batch_end(self, trainer, *_):
            self.save(trainer, "")

        def on_validation_end(self, trainer, _):
            self.save(trainer, "validated-")

        def on_train_epoch_end(self, trainer, _):
            self.save(trainer, "ended-")

    trainer, module, batches = lightning_trainer(callbacks=[Saver()], **more), Module(), make()
    if hook is not None:
        module.on_train_epoch_start = lambda: batches.set_epoch(module.current_epoch + hook)
    training = for_lightning(batches, trainer) if adapter else wrap(batches) if wrap else batches
    validation = batches if same else make(shuffle=False)
    if inside:  # Lightning rebuilds a loader that is made inside its hook in another way
        module.train_dataloader, training = lambda: make(), None
    trainer.fit(module, training, validation, ckpt_path=resume and folder / f"{resume}.ckpt")
    return module.model


def with_keras(make, folder, resume=None):
    import keras
    import tensorflow as tf

    import rfx_tf

    seen, batches, path = Model(), pipeline(), str(folder / "{}.json")

    class Noting(keras.Model):
        def call(self, x):
            return x

        def train_step(self, pair):
            tf.numpy_function(lambda numbers: seen.steps.append([batches.epoch, numbers.tolist()]), [pair[1]], [])
            return {}

        def test_step(self, pair):
            tf.numpy_function(lambda numbers: seen.evaluated.extend(numbers.tolist()), [pair[1]], [])
            return {}

    def save(*_, **__):
        Path(path.format(len(seen.steps) + (resume or 0))).write_text(json.dumps(batches.state_dict()))

    def pairs(stage):
        return rfx_tf.dataset(stage).map(lambda batch: (batch["x"].raw_tensor, batch["n"].raw_tensor))

    if resume:
        batches.load_state_dict(json.loads(Path(path.format(resume)).read_text()))
    model = Noting()
    model.compile(jit_compile=False)
    options = {"callbacks": [keras.callbacks.LambdaCallback(on_train_batch_end=save)], "shuffle": False, "verbose": 0}
    model.fit(pairs(batches), epochs=EPOCHS, initial_epoch=batches.epoch - 1, **options)
    model.evaluate(pairs(pipeline(shuffle=False)), verbose=0)
    return seen


SHARD, STREAM, WORKERS = {"shard": True}, {"shard": True, "lengths": None}, {"num_workers": 2}
#: By name: the run, the loader's options, and on how many ranks.
ROWS = {
    "plain loop": (plain, SHARD, (1, 2)),
    "plain loop, workers": (plain, {**WORKERS, "persistent_workers": True}, (1,)),
    "plain loop, no lengths": (plain, STREAM, (1, 2)),
    "plain loop, no lengths, workers": (plain, {"lengths": None, **WORKERS}, (1,)),
    "plain loop, skipping": (plain_by_skipping, SHARD, (1, 2)),
    "Trainer": (with_trainer, SHARD, (1, 2)),
    "Trainer, workers": (with_trainer, WORKERS, (1,)),
    "Trainer, prepared": (partial(with_trainer, prepared=True), {}, (1, 2)),
    "Trainer, prepared, Shard": (partial(with_trainer, prepared=True), SHARD, (2,)),
    "Trainer subclass, proxy": (partial(with_trainer, wrap=Proxy, base=OwnEpochs), SHARD, (1, 2)),
    "Trainer subclass, prepared, proxy": (
        partial(with_trainer, prepared=True, wrap=Proxy, base=SkipsInside),
        {},
        (1, 2),
    ),
    "accelerate": (with_accelerate, {}, (1, 2)),
    "accelerate, workers": (with_accelerate, {**WORKERS, "persistent_workers": True}, (1,)),
    "accelerate, Shard": (with_accelerate, SHARD, (2,)),
    "accelerate, its states": (with_accelerates_states, {}, (1, 2)),
    "accelerate, its states, workers": (with_accelerates_states, WORKERS, (1,)),
    "Lightning": (with_lightning, {}, (1, 2)),
    "Lightning, workers": (with_lightning, {**WORKERS, "persistent_workers": True}, (1,)),
    "Lightning, Shard": (with_lightning, SHARD, (2,)),
    "Lightning, made in its hook": (partial(with_lightning, inside=True), {}, (1, 2)),
    "Lightning, set_epoch in a hook": (partial(with_lightning, hook=0), {}, (1, 2)),
    "Lightning, proxy": (partial(with_lightning, wrap=Proxy), SHARD, (1, 2)),
    "Lightning, validating on it": (partial(with_lightning, same=True, val_check_interval=3), {}, (1, 2)),
    "Lightning, no lengths": (partial(with_lightning, adapter=True), STREAM, (1, 2)),
    "Lightning, no lengths, workers": (partial(with_lightning, adapter=True), {**STREAM, **WORKERS}, (1, 2)),
    "Fabric": (with_fabric, {}, (1, 2)),
    "Fabric, no lengths": (with_fabric, STREAM, (1, 2)),
    "Keras": (with_keras, {}, (1,)),
}


def outcome(name, folder):
    """What the model saw in an unbroken run, and in runs that resumed within the second epoch and at its end."""
    run, options, _ = ROWS[name]
    make = partial(loader, **options)
    whole = run(make, folder)
    if ranks() > 1:
        torch.distributed.barrier()
    first, second = (sum(step[0] == epoch for step in whole.steps) for epoch in sorted(dict(whole.steps))[:2])
    resumed = [(done, run(make, folder, done).steps) for done in (first + 2, first + second)]
    return {"whole": whole.steps, "evaluated": whole.evaluated, "resumed": resumed}


def lightning_from_one_rank(folder, done=3):
    """Resume what Lightning has saved on one rank."""
    if rank() == 0:
        alone = data_loader(Shard(pipeline(), rank=0, world_size=1), collate_fn=as_dict)
        with_lightning(lambda **_: alone, folder, devices=1, strategy="auto", limit_val_batches=0)
    torch.distributed.barrier()
    return with_lightning(loader, folder, done).steps


def trainer_skips_in_a_wrapper(folder):
    with_trainer(loader, folder, prepared=True, wrap=Proxy, num_train_epochs=1)
    torch.distributed.barrier()
    with_trainer(loader, folder, 2, prepared=True, wrap=Proxy)


def prepared_with(**config):
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**config))
    return list(accelerator.prepare(loader()))


#: What must be refused on two ranks, by the words of the error.
REFUSALS = {
    "dispatch_batches=True joins": lambda _: prepared_with(dispatch_batches=True),
    "split_batches=True cannot": lambda _: prepared_with(split_batches=True),
    "2 ranks would get all batches": partial(with_trainer, loader),
    "neither the pipeline nor the trainer divides": partial(with_lightning, partial(loader, lengths=None)),
    "no epoch was set, as when skip_first_batches() gets a wrapper": trainer_skips_in_a_wrapper,
    "From this checkpoint, Lightning would end an epoch early": lightning_from_one_rank,
    "drop_remainder": lambda _: list(accelerate.Accelerator(cpu=True).prepare(data_loader(pipeline(max_seqs=1)))),
    "but Shard has world_size=3": lambda _: len(
        accelerate.Accelerator(cpu=True).prepare(data_loader(Shard(pipeline(), rank=0, world_size=3)))
    ),
}


def trainer_with_a_progress_bar(folder, prepared=True):
    return with_trainer(loader, folder, prepared=prepared, wrap=partial(tqdm, disable=True), save_strategy="no").steps


def predictions(_):
    return lightning_trainer(enable_checkpointing=False).predict(Module(), loader(shuffle=False))


def main(folder):
    accelerate.PartialState(cpu=True)  # starts the process group
    jobs = {name: partial(outcome, name) for name, row in ROWS.items() if 2 in row[2]}
    results = {}
    jobs |= {"predictions": predictions, "progress bar": trainer_with_a_progress_bar}
    for number, (name, job) in enumerate({**jobs, **REFUSALS}.items()):
        try:
            results[name] = job(folder / str(number))
        except Exception:
            results[name] = traceback.format_exc()
        accelerate.state.AcceleratorState._reset_state()
        (folder / f"rank{rank()}.json").write_text(json.dumps(results, default=str))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
