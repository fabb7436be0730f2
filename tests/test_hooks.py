"""Which subclasses keep a fast path. tests/layers and tests/models check what they compute."""

import equinox as eqx
import jax.numpy as jnp
import pytest
from support import KEY

import zoo
from zoo.hooks import Foldable, Gathering, Selecting, Spectral, fold
from zoo.layers import Linear


class Tanh:
    def __call__(self, x):
        return super().__call__(jnp.tanh(x))


class Renamed(Linear):
    pass


class Doubled(Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class BelowDoubled(Doubled):
    pass


class FoldableAgain(Doubled):
    after = Linear.after


class Mixed(Tanh, Linear):
    pass


@pytest.mark.parametrize(
    ("kind", "folds"),
    [
        (Renamed, True),
        (Doubled, False),
        (BelowDoubled, False),
        (FoldableAgain, True),
        (Mixed, False),
    ],
)
def test_a_subclass_is_folded_unless_it_may_compute_something_else(kind, folds):
    assert (fold(kind(3, 2, key=KEY), jnp.ones((3, 1))) is not None) == folds


def test_a_hook_must_be_inherited():
    class Named:
        def eigenvalues(self):
            return jnp.ones(1)

    assert not isinstance(Named(), Spectral)


@pytest.mark.parametrize("name", zoo.list_layers())
def test_no_layer_has_a_fast_path_that_an_edited_copy_of_its_file_would_keep(name):
    layer = eqx.filter_eval_shape(zoo.create_layer, name, 8, key=KEY)
    assert not isinstance(layer, Foldable | Gathering | Selecting)
