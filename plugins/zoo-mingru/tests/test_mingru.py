import jax
import numpy as np
import pytest
from zoo_mingru import MinGRULayer, MinLSTMLayer

import zoo


@pytest.mark.parametrize("name", ["mingru", "minlstm"])
def test_is_found_by_name_and_keeps_the_contract(name):
    assert name in zoo.list_models()
    zoo.testing.check_model(name, hidden_size=8, layers=1)


@pytest.mark.parametrize("kind", [MinGRULayer, MinLSTMLayer])
def test_matches_the_equations(kind):
    rng = np.random.default_rng(0)
    layer = kind(4, key=jax.random.key(0))
    layer = jax.tree.map(lambda w: rng.normal(size=w.shape).astype(np.float32), layer)
    xs, h, expected = rng.normal(size=(9, 4)), np.zeros(4), []
    for x in xs:
        i, *f = (1 / (1 + np.exp(-gate.weight @ x - gate.bias)) for gate in layer.gates)
        keep, write = (f[0] / (f[0] + i), i / (f[0] + i)) if f else (1 - i, i)
        h = keep * h + write * (layer.candidate.weight @ x + layer.candidate.bias)
        expected.append(h)
    np.testing.assert_allclose(jax.tree.map(jax.numpy.asarray, layer)(xs), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "gates"), [("mingru", 1), ("minlstm", 2)])
def test_declares_a_layer_of_the_same_name(name, gates):
    layer = zoo.create_layer(name, 4, key=jax.random.key(0))
    assert len(layer.gates) == gates and type(layer).__doc__
    assert jax.eval_shape(lambda xs: layer(xs), np.ones((3, 4), np.float32)).shape == (3, 4)
