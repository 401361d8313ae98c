import pytest

from examples import recipes


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_a_recipe_gives_the_result_that_it_states(recipe):
    recipe()
