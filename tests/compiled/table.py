"""The table of mode against op: what the tests of the further modes run, and what docs/compiling.md must say."""

from tests import programs
from tests.modes import BY_BACKEND

YES, CAPACITY, NO = "yes", "capacity", "no"

OPS = {
    "`pack_padded`, `pad_packed`": ["pack_and_pad", "pack_time_major", "pack_nested"],
    "`enforce_sorted`": ["pack_sorted"],
    "`masked_select`, `masked_scatter`": ["select_all", "select_in_each_sequence", "select_sequences"],
    "`Packing`": ["packing", "packed_reductions"],
    "`gather`": ["gather", "gather_clipped", "reorder_beams"],
    "`clip_by_value`": ["clip"],
    "arithmetic, `merge_dims`, `apply`": ["arithmetic", "merge_and_split", "apply"],
    "reductions, `softmax`": ["reductions", "attention"],
    "sequence ops, `scatter`": ["reverse_and_shift", "slice_and_concat", "scatter"],
}

# Each mode, and whether its shapes may depend on values.
MODES = {
    "inductor": True,
    "export": True,
    "func.grad": True,
    "autocast": True,
    "inference": True,
    "checkpoint": True,
    "vmap": False,
    "meta": False,
    "CUDA graph": False,
    "XLA": False,
    "SavedModel": True,
}

ALL = [programs.PROGRAMS[name] for names in OPS.values() for name in names]
SIZED = [program for program in ALL if program.takes_capacity]
BATCHES = [programs.batch(), programs.batch(programs.OTHER_LENGTHS, seed=1)]


def cell(mode, op):
    sized = any(programs.PROGRAMS[name].takes_capacity for name in OPS[op])
    return CAPACITY if sized and not MODES[mode] else YES


def cases(mode):
    """The programs that a mode runs, each with a capacity or None."""
    free = [(program, None) for program in ALL if MODES[mode] or not program.takes_capacity]
    return free + [(program, programs.CAPACITY) for program in SIZED]


class Joint:
    """Several programs as one function, so that they are compiled once.

    Each has its own copy of the float inputs, which keeps their gradients apart.
    """

    def __init__(self, cases):
        self.cases = cases
        first = programs.batch()
        self.names = []  # of each input: its array, and the case that owns it
        self._calls = []
        for number, (program, capacity) in enumerate(cases):
            wanted = [(name, number if first[name].dtype.kind == "f" else None) for name in program.arguments]
            self.names += [name for name in wanted if name not in self.names]
            self._calls.append((program.bind(capacity), [self.names.index(name) for name in wanted]))

    def inputs(self, arrays):
        return [arrays[name] for name, _ in self.names]

    def function(self):
        calls = self._calls

        def joint(*raws):
            return tuple([raw for fn, picks in calls for raw in fn(*[raws[pick] for pick in picks])])

        return joint

    def assert_right(self, arrays, results, gradients=None):
        results = list(results)
        owners = [owner for _, owner in self.names if owner is not None]
        for number, (program, _) in enumerate(self.cases):
            program.assert_results([results.pop(0) for _ in program.expected(arrays)], arrays)
            if gradients is not None:
                program.assert_gradients([g for g, owner in zip(gradients, owners) if owner == number], arrays)
        assert not results


def check(backend, wrap, cases):
    """Wrap the programs once, with ``wrap(fn, raws)``, and hold that to values and gradients on different batches."""
    mode, joint = BY_BACKEND[backend], Joint(cases)
    wrapped = wrap(joint.function(), mode.arrays(joint.inputs(BATCHES[0])))
    for arrays in BATCHES:
        joint.assert_right(arrays, *mode.run_with_gradients(wrapped, joint.inputs(arrays)))
