"""The table of mode against op: what the tests of the further modes run, and what docs/compiling.md must say."""

import os

from tests.support import programs

YES, CAPACITY, NO = "yes", "capacity", "no"

OPS = {
    "pack, pad": ["pack_and_pad", "pack_sorted", "pack_time_major", "pack_nested"],
    "select, scatter, repeat": ["pad_and_repeat", "select_all", "select_in_each_sequence", "select_sequences"],
    "`Packing`": ["packing", "packed_reductions", "within_packed_rows", "segments"],
    "gather": ["gather", "gather_clipped", "reorder_beams"],
    "clip": ["clip"],
    "reductions": ["reductions", "attention", "advantages"],
    "other ops": ["arithmetic", "merge_and_split", "apply", "reverse_and_shift", "slice_and_concat", "scatter"]
    + ["windows", "ordering", "products_and_stacks", "attending", "left_padding"],
}

# What each mode gives for an op whose result's shape depends on values.
MODES = {
    "inductor": YES,
    "torch.export": YES,
    "ONNX": YES,
    "torch.func.grad": YES,
    "torch.func.vmap": CAPACITY,
    "autocast": YES,
    "inference_mode": YES,
    "checkpoint": YES,
    "meta device": CAPACITY,
    "CUDA graph": CAPACITY,
    "torch.jit.trace": NO,
    "XLA": CAPACITY,
    "SavedModel": YES,
}

ALL = [programs.PROGRAMS[name] for names in OPS.values() for name in names]
SIZED = [program for program in ALL if program.takes_capacity]
BATCHES = [programs.batch(), programs.batch(programs.OTHER_LENGTHS, seed=1)]


def cell(mode, op):
    sized = any(programs.PROGRAMS[name].takes_capacity for name in OPS[op])
    return MODES[mode] if sized or MODES[mode] == NO else YES


def cases(mode):
    """The programs that a mode runs, each with a capacity or None."""
    free = [(program, None) for program in ALL if MODES[mode] == YES or not program.takes_capacity]
    if mode == "autocast":  # it narrows a product, which the tests of matmul and of call check
        free = [case for case in free if case[0].name not in ("products_and_stacks", "attending")]
    return free + [(program, programs.CAPACITY) for program in SIZED]


def slow_cases(mode, names):
    """Groups of cases to compile together: the named programs, or with RFX_COMPILE_ALL=1, which takes long, all."""
    if os.environ.get("RFX_COMPILE_ALL") == "1":
        return [[case] for case in cases(mode)]
    return [[(programs.PROGRAMS[name], None) for name in names]]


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


def check(mode, wrap, cases, batches=BATCHES):
    """Wrap the programs once, with ``wrap(fn, raws)``, and hold that to values and gradients on different batches."""
    joint = Joint(cases)
    wrapped = wrap(joint.function(), mode.arrays(joint.inputs(BATCHES[0])))
    for arrays in batches:
        joint.assert_right(arrays, *mode.run_with_gradients(wrapped, joint.inputs(arrays)))
