"""What a Flax module brings: random streams, modes, and variables that do not train."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, assert_close

import zoo
from zoo.model import parameter_count, with_dropout

nnx = pytest.importorskip("flax.nnx")
XS = jnp.ones((30, 4))


class Noisy(nnx.Module):
    def __init__(self, width, *, rngs):
        self.first = self.second = nnx.Linear(width, width, rngs=rngs)
        self.fixed = nnx.Variable(jax.random.normal(rngs.params(), (1, 1, width)))
        self.bare = jnp.ones((1, 1, width))
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, train=True):
        return self.drop(self.mix(x)) + 100 * train, None

    @nnx.remat
    def mix(self, x):
        return self.second(self.first(x)) * self.fixed[...] * self.bare


def test_dropout_follows_the_key_and_only_parameters_count():
    layer = eqx.filter_jit(zoo.create_layer)(Noisy, 4, key=KEY)
    assert parameter_count(layer) == 20
    wanted = Noisy(4, rngs=nnx.Rngs(KEY))
    wanted.eval()
    assert_close(layer(XS), wanted(XS[None], train=False)[0][0], 1e-6)
    run = eqx.filter_jit(lambda layer, seed: with_dropout(layer, jax.random.key(seed))(XS))
    first, again, other = (run(layer, np.array(seed)) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any() and 0.3 < (first == 100).mean() < 0.7


def test_a_linen_module_is_refused():
    with pytest.raises(zoo.ZooError, match="only NNX works"):
        zoo.create_layer(pytest.importorskip("flax.linen").Dense, 4, key=KEY)


def test_batch_normalisation_is_refused():
    layer = zoo.create_layer(lambda width, rngs: nnx.BatchNorm(width, rngs=rngs), 4, key=KEY)
    with pytest.raises(zoo.ZooError, match="changes 'mean' as it runs"):
        jax.eval_shape(jax.vmap(with_dropout(layer, KEY)), XS[None])
