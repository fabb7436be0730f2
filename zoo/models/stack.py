"""The one backbone, with any pattern of layers."""

from typing import Unpack

from jaxtyping import PRNGKeyArray

from zoo.layers.backbone import Backbone, preset, width_of
from zoo.layers.stack import Stack
from zoo.registry.pattern import Pattern


@preset(hidden_size=64, layers=2, norm=True, skip=True)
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
