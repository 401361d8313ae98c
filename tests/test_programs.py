"""The whole catalogue in every mode: values and gradients against plain loops."""

import pytest

from tests import programs

each_program = pytest.mark.parametrize("program", programs.PROGRAMS.values(), ids=repr)


@each_program
def test_values_and_gradients_are_those_of_plain_loops(mode, program):
    programs.check(mode, program)
