"""Where a pipeline stands within an epoch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ._journal import Buffer, Queue, contents

#: Where all stages stood at one moment. It is cheap to make, and `Pass.position` turns it into StageStates.
Mark = list[tuple[Any, ...]]


@dataclass
class StageState:
    """All that a stage remembers. It is up to date whenever the stage yields."""

    buffers: list[Buffer]
    count: int = 0
    #: Values that leave in the order in which they came, while their samples change places.
    queue: Queue = field(default_factory=Queue)
    dropped_samples: int = 0
    dropped_batches: int = 0
    cut_samples: int = 0


@dataclass
class Pass:
    """One pass over the data. Each iterator has its own, so two iterators never disturb each other."""

    epoch: int
    #: (index, count) of the loader worker that runs this pass.
    worker: tuple[int, int]
    states: list[StageState]
    #: False in a loaded state until it is iterated: until then its buffers hold only recipes.
    started: bool = False
    #: Why the pass does not tell where the pipeline stands, if it does not.
    unknown: str | None = None
    #: Where the stages stood when the user last got a batch. `states` runs ahead of that while the next is made.
    delivered: Mark | None = None
    #: Above 0 if the epoch is fitted to a trainer's fixed number of steps: among how many ranks the trainer deals.
    fitted: int = 0
    #: Whether the pass goes on from format 1, under which a Hugging Face stream was one epoch ahead.
    from_format_1: bool = False

    def mark(self) -> Mark:
        return [
            (
                list(map(Buffer.bookmark, state.buffers)),
                state.queue.bookmark(),
                state.count,
                state.dropped_samples,
                state.dropped_batches,
                state.cut_samples,
            )
            for state in self.states
        ]

    def position(self) -> list[StageState]:
        """The stages as of the last batch that was delivered."""
        if (delivered := self.delivered) is None:
            return self.states
        return [
            StageState(
                [Buffer((recipe, None) for recipe in contents(buffer)) for buffer in buffers],
                count,
                Queue(contents(queue)),
                *counters,
            )
            for buffers, queue, count, *counters in delivered
        ]
