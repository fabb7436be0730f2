"""The built-in models. Each is built as `(in_size, out_size, *, key, **options)`.

`GatedRNN` and `LinearAttention` are the networks of Zucchet et al. 2023. Each other class is the
backbone around one layer, and takes the options of `zoo.layers.Backbone` and of that layer:
`GLA(5, 5, key=key, layers=4, heads=8)`. `zoo.create_model(name, ...)` does that for any layer.
"""

from zoo.models.gated_rnn import GatedRNN
from zoo.models.linear_attention import LinearAttention
from zoo.models.presets import (
    GLA,
    GRU,
    LRU,
    LSTM,
    RGLRU,
    S5,
    DeltaNet,
    Elman,
    GatedDeltaNet,
    Mamba,
    Mamba2,
    Transformer,
)

__all__ = [
    "GLA",
    "GRU",
    "LRU",
    "LSTM",
    "RGLRU",
    "S5",
    "DeltaNet",
    "Elman",
    "GatedDeltaNet",
    "GatedRNN",
    "LinearAttention",
    "Mamba",
    "Mamba2",
    "Transformer",
]
