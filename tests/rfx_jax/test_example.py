import jax
import numpy as np
import pytest

import rfx_jax
from examples import train_jax
from rfx.data import collate_rows

pytestmark = pytest.mark.jax


def test_the_model_learns_with_one_compilation():
    compilations = []

    def listen(event, seconds, **_):
        compilations.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)  # older releases cannot take it off again
    losses = train_jax.main(8)
    assert len(compilations) == 1 and len(losses) == 8 and losses[-1] < losses[0] - 1


def test_packed_sequences_have_the_loss_that_they_have_in_rows_of_their_own():
    samples = [{"bytes": list(text[:-1]), "labels": list(text[1:])} for text in (b"pack", b"these", b"up")]
    weights = {name: 5 * values for name, values in train_jax.initial_weights().items()}
    loss = rfx_jax.jit(train_jax.loss)
    apart = [{**sample, "row_idx": row} for row, sample in enumerate(samples)]
    together, alone = [float(loss(weights, collate_rows(rows, length=9, rows=3))) for rows in (samples, apart)]
    np.testing.assert_allclose(together, alone, rtol=1e-5)
