"""Every layer is a model of the same name, and some are typed classes too."""

import inspect
import typing

import equinox as eqx
import jax
import pytest
from backbones import LAYERS as BUILT_IN_LAYERS
from backbones import Map, blank
from support import KEY, tiered

import zoo
from zoo import layers, models
from zoo.models import presets
from zoo.registry import LAYERS, MODELS

CLASSES = [getattr(models, name) for name in models.__all__]
PRESETS = [kind for kind in CLASSES if issubclass(kind, layers.AbstractStack)]


def fields(model):
    """What a backbone holds, whatever its class."""
    return model.embedding, model.blocks, model.norm, model.readout, model.embedding_dropout


@pytest.mark.parametrize("name", BUILT_IN_LAYERS)
def test_a_model_has_the_structure_and_options_of_its_layer(name):
    assert name in zoo.list_models()
    assert eqx.tree_equal(fields(blank(name)), fields(blank("stack", pattern=name)))
    assert LAYERS.get(name).options.items() <= MODELS.get(name).options.items()


@pytest.mark.parametrize("name", tiered(["diagonal", "gla", "kda"], quick=["diagonal"]))
def test_a_model_has_the_weights_of_its_layer(name):
    options = {"hidden_size": 4, "layers": 1} | ({} if name == "diagonal" else {"heads": 4})
    model = zoo.create_model(name, 3, 2, key=KEY, **options)
    stack = zoo.create_model("stack", 3, 2, key=KEY, pattern=name, **options)
    assert eqx.tree_equal(fields(model), fields(stack))


@pytest.mark.parametrize("kind", PRESETS)
def test_the_static_options_of_a_class_are_those_that_it_takes(kind):
    (declared,) = typing.get_args(inspect.unwrap(kind.__init__).__annotations__["options"])
    options = MODELS.get(kind).options
    assert typing.get_type_hints(declared) == {name: o.type for name, o in options.items()}
    assert all(option.help for option in options.values())
    assert type(blank(MODELS.get(kind).name)) is kind


def test_only_abstract_classes_are_subclassed():
    kinds = [*vars(layers).values(), *vars(presets).values(), *CLASSES]
    modules = [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, eqx.Module)]
    bases = {b for kind in modules for b in kind.__mro__[1:] if b.__module__.startswith("zoo.")}
    assert all(inspect.isabstract(base) for base in bases)


def test_a_registered_layer_is_a_model_until_a_model_takes_its_name():
    def scaled(width, *, key, gain: float = 1.0):
        return Map(jax.tree_util.Partial(lambda gain, xs: gain * xs, gain))

    zoo.register_layer("scaled", scaled)
    model = blank("scaled", gain="3")
    assert [block.layer.recurrence.function.args for block in model.blocks] == [(3.0,)] * 2
    zoo.register_model("scaled", models.LinearAttention)
    assert type(blank("scaled")) is models.LinearAttention


def test_an_option_of_both_the_layer_and_the_backbone_does_not_go_astray():
    def noisy(width, *, key, dropout: float = 0.5):
        assert dropout == 0.5
        return Map()

    zoo.register_layer("noisy", noisy)
    assert blank("noisy").embedding_dropout is None
    with pytest.raises(zoo.ZooError, match=r"both .* have an option 'dropout'.*--layer"):
        blank("noisy", dropout=0.3)
