"""The cache of recipes under torch.compile."""

import pytest

from rfx._core import recipes
from tests.compiled.compilers import Compiler, assert_same, encoder


@pytest.mark.again
def test_the_state_of_the_cache_causes_no_extra_graph():
    compiler = Compiler("torch")
    compiled = compiler(encoder)
    for number, lengths in enumerate([[3, 2], [4, 1, 2], [2, 5], [6, 0, 3, 2], [2, 2], [7, 3, 1]]):
        x = compiler.batch(lengths)
        expected = encoder(x)
        assert recipes._templates
        if number % 2:
            recipes._templates.clear()
        assert_same(compiled(x), expected)
    assert compiler.graphs == 1
