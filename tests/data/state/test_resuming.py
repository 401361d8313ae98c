"""Random pipelines and loaders, interrupted at random points, deliver every sample exactly once."""

import copy
import itertools
import json
import os
import signal
import sys
import traceback
from random import Random

import pytest
import torch.distributed.checkpoint as dcp

from rfx_torch import data_loader
from tests.data.helpers import everything, shuffled
from tests.data.random_pipelines import build, random_spec, shown

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*dropped",
    "ignore:This DataLoader will create",
    "ignore:'set_vital' is deprecated",
    "ignore:torch.distributed is disabled",
)


class Preempted(BaseException):
    pass


class Interruption:
    """A hook that strikes at one of its calls: by an exception, or by a signal whose handler saves the state."""

    def __init__(self, call=-1, how=KeyboardInterrupt):
        self.calls, self.call, self.how = 0, call, how

    def __call__(self):
        self.calls += 1
        if self.calls == self.call:
            if self.how is signal:
                signal.raise_signal(signal.SIGTERM)
            raise self.how

    def collate(self, item):
        self()
        return shown(item)


def run_until_interrupted(subject, delivered):
    """The state at the interruption, or None if the epoch came to its end."""

    def handler(*_):
        raise Preempted(subject.state_dict())

    before = signal.signal(signal.SIGTERM, handler)
    try:
        for item in subject:
            delivered.append(item)
    except Preempted as error:
        return error.args[0]
    except (KeyboardInterrupt, OSError) as error:
        traceback.clear_frames(error.__traceback__)  # or torch's workers wait for the garbage collector
        return subject.state_dict()
    finally:
        signal.signal(signal.SIGTERM, before)
    return None


def subject_of(kind, spec, lengths, hook):
    """What is iterated, and saves the state."""
    pipeline = build(spec, lengths=lengths, hook=hook)
    if kind == "pipeline":
        return pipeline
    loader = data_loader(pipeline, collate_fn=hook.collate, stateful=kind == "stateful loader")
    if kind == "pipeline in a loader":
        loader.state_dict, loader.load_state_dict = pipeline.state_dict, pipeline.load_state_dict
    return loader


@pytest.mark.parametrize("kind", ["pipeline", "pipeline in a loader", "stateful loader"])
@pytest.mark.again
def test_a_run_that_is_interrupted_again_and_again_equals_the_unbroken_one(kind):
    interruptions = 0
    for seed in range(100):
        random = Random(seed)
        spec, lengths, counter = random_spec(random), random.choice([None, None, "dict"]), Interruption()
        unbroken = subject_of(kind, spec, lengths, counter)
        unbroken.set_epoch(2)
        state, expected, delivered = unbroken.state_dict(), list(unbroken), []
        for attempt in itertools.count():
            how = random.choice([signal, KeyboardInterrupt, OSError])
            hook = Interruption(random.randint(1, counter.calls + 1) if attempt < 4 else -1, how)
            subject = subject_of(kind, spec, lengths, hook)
            subject.load_state_dict(json.loads(json.dumps(state)))
            if (state := run_until_interrupted(subject, delivered)) is None:
                break
            interruptions += 1
        assert list(map(shown, delivered)) == list(map(shown, expected)), spec
    assert interruptions > 100


def test_a_state_may_be_taken_at_any_line_of_the_stages():
    def trace(frame, event, _):
        if "rfx/data" not in frame.f_code.co_filename.replace(os.sep, "/"):
            return None
        if event == "line" and frame.f_code.co_name not in delivering and random.random() < 0.02:
            taken.append((len(delivered), pipeline.state_dict()))
        return trace

    checked, delivering = 0, ("__next__", "deliver", "finish")  # these are the moment of delivery itself
    for seed in range(25):
        random = Random(seed)
        spec = random_spec(random)
        pipeline, reference, taken, delivered = build(spec), build(spec), [], []
        states = [reference.state_dict(), *(reference.state_dict() for _ in reference)]
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            delivered.extend(pipeline)
        finally:
            sys.settrace(before)
        assert all(state == states[count] for count, state in taken), spec
        checked += len(taken)
    assert checked > 1000


@pytest.mark.parametrize("seed", range(6))
def test_a_loader_with_workers_resumes_after_an_error_or_a_signal_from_a_worker(seed):
    random, main = Random(seed), os.getpid()
    spec = next(each for each in iter(lambda: random_spec(random), None) if len(list(build(each))) > 8)
    lengths = "dict" if seed % 3 == 2 else None

    def loader_of(call):
        hook = Interruption(call, OSError)
        options = {"stateful": True, "num_workers": 2, "snapshot_every_n_steps": 1 + seed % 3}
        return data_loader(build(spec, lengths=lengths, hook=hook), collate_fn=hook.collate, **options)

    expected, delivered, waiting = list(loader_of(-1)), [], []
    broken = loader_of(random.randint(5, 15))
    if seed % 2:  # the signal comes while the main process waits for a batch
        broken = loader_of(-1)
        running = iter(broken)
        delivered += itertools.islice(running, random.randint(1, 7))

        def profile(frame, event, _):
            if event == "return" and frame.f_code.co_name == "_next_data" and os.getpid() == main:
                waiting.append(broken.state_dict())

        sys.setprofile(profile)
        try:
            next(running)
        finally:
            sys.setprofile(None)
    state = waiting[-1] if seed % 2 else run_until_interrupted(broken, delivered)
    resumed = loader_of(-1)
    resumed.load_state_dict(json.loads(json.dumps(state)))
    assert len(delivered) < len(expected) and delivered + list(resumed) == expected


def single_changes(value):
    """Each copy of `value` that differs from it in one place."""
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            for changed in single_changes(value[key]):
                yield replaced(value, key, changed)
            shorter = copy.copy(value)
            del shorter[key]
            yield shorter
        yield [*value, *value[-1:]] or [0] if isinstance(value, list) else {**value, "more": 0}
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, (int, float)):
        yield from {value + 1, value - 1, 0, 10**6} - {value}
    elif isinstance(value, str):
        yield value + "x"
    yield None if value is not None else 1


def replaced(container, key, value):
    container = copy.copy(container)
    container[key] = value
    return container


@pytest.mark.parametrize("seed", range(8))
def test_any_single_change_to_a_state_is_refused_and_changes_nothing(seed):
    random = Random(seed)
    spec = next(each for each in iter(lambda: random_spec(random), None) if len(list(build(each))) > 4)
    subject = build(spec, lengths="dict" if seed == 7 else None)
    if seed < 2:
        subject = data_loader(subject, collate_fn=shown, stateful=True, num_workers=2 * seed)
    running = iter(subject)
    next(running), next(running)
    state, rest = subject.state_dict(), list(map(shown, running))
    subject.load_state_dict(state)
    changes = list(single_changes(state))
    for changed in random.sample(changes, min(len(changes), 400)):
        with pytest.raises(ValueError, match="damaged|another pipeline|not the state|format version"):
            subject.load_state_dict(changed)
    assert list(map(shown, subject)) == rest


def test_the_order_of_a_states_keys_does_not_matter():
    pipeline, resumed = everything(shuffled()), everything(shuffled())
    running = iter(pipeline)
    next(running)
    resumed.load_state_dict(json.loads(json.dumps(pipeline.state_dict(), sort_keys=True)))
    assert list(map(shown, resumed)) == list(map(shown, running))


@pytest.mark.parametrize("num_workers", [None, 0, 2], ids=["pipeline", "loader", "workers"])
@pytest.mark.parametrize("steps", [0, 3, 99])
def test_a_state_passes_through_torchs_distributed_checkpoint(num_workers, steps, tmp_path):
    def subject():
        pipeline = everything(shuffled())
        if num_workers is None:
            return pipeline
        return data_loader(pipeline, collate_fn=shown, stateful=True, num_workers=num_workers)

    first, second = subject(), subject()
    first.set_epoch(2)
    running = iter(first)
    list(itertools.islice(running, steps))
    dcp.save({"data": first}, checkpoint_id=tmp_path)
    dcp.load({"data": second}, checkpoint_id=tmp_path)
    assert second.epoch == 2 and list(map(shown, second)) == list(map(shown, running))
