"""The backbone as a model: around a pattern of layers, or around one kind of layer."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar, Unpack

from jaxtyping import PRNGKeyArray

from zoo.errors import ZooError
from zoo.forms import build_layer
from zoo.layers.backbone import BACKBONE_OPTIONS, Backbone, preset, width_of, with_options
from zoo.layers.stack import MakeLayer, Stack
from zoo.model import SequenceModel
from zoo.registry.options import read_options, signature, summary
from zoo.registry.pattern import Pattern

F = TypeVar("F", bound=Callable[..., Any])
LayerFactory: TypeAlias = Callable[..., SequenceModel]

# `--model NAME` and `--layer NAME` share these, and so are the same network.
_DEFAULTS: Backbone = {"hidden_size": 64, "layers": 2, "norm": True, "skip": True}


@preset(**_DEFAULTS)
def stack(
    in_size: int,
    out_size: int,
    *,
    key: PRNGKeyArray,
    pattern: Pattern | str = "deltanet",
    **backbone: Unpack[Backbone],
) -> Stack:
    """An embedding, layers that cycle through a pattern, and a readout.

    `LAYER.OPTION` sets an option of one layer of the pattern, and a bare option that of every
    layer that has it. `zoo describe --layer NAME` lists those.

    Args:
        pattern: Layers joined by `+`: names from `zoo list layers`, or `file.py:factory`.
    """
    makers = Pattern.of(pattern).makers(width_of(backbone))
    return Stack(in_size, out_size, makers, key=key, **backbone)


def options_of(layer: LayerFactory, **defaults: Any) -> Callable[[F], F]:
    """A decorator like `preset`, which gives a constructor the layer's options as well."""
    own = {name: o for name, o in read_options(layer, 1).items() if name not in BACKBONE_OPTIONS}
    return with_options(BACKBONE_OPTIONS | own, {**_DEFAULTS, **defaults})


def layer_maker(layer: LayerFactory, options: Mapping[str, Any]) -> MakeLayer:
    """The function from a key to the layer, with those options that are not the backbone's."""
    own = {name: value for name, value in options.items() if name not in BACKBONE_OPTIONS}
    return lambda key: build_layer(layer, signature(layer), options["hidden_size"], key, own)


def backbone_around(layer: LayerFactory) -> Callable[..., Stack]:
    """The factory of the model that the registry gives a layer which has no model of its name."""
    shared = read_options(layer, 1).keys() & BACKBONE_OPTIONS.keys()

    def model(in_size: int, out_size: int, *, key: PRNGKeyArray, **options: Any) -> Stack:
        for name in sorted(shared):
            if options[name] != _DEFAULTS.get(name, BACKBONE_OPTIONS[name].default):
                raise ZooError(
                    f"both the backbone and the layer have an option '{name}'. Name the layer "
                    f"with --layer, where LAYER.{name} sets the layer's."
                )
        backbone = {name: options[name] for name in BACKBONE_OPTIONS}
        return Stack(in_size, out_size, layer_maker(layer, options), key=key, **backbone)

    model.__doc__ = summary(layer)
    return options_of(layer)(model)
