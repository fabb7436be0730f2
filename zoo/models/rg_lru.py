"""The RG-LRU model."""

from jaxtyping import PRNGKeyArray

from zoo.layers import GateKind, RGLRULayer, Stack


class RGLRU(Stack):
    """Griffin's recurrent block: a real-gated linear recurrent unit (De et al. 2024).

    Args:
        conv_size: How many positions the convolution sees.
    """

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        key: PRNGKeyArray,
        hidden_size: int = 64,
        layers: int = 2,
        input_gate: GateKind = "none",
        output_gate: GateKind = "none",
        norm: bool = True,
        skip: bool = True,
        mlp_ratio: int = 0,
        conv_size: int = 4,
    ) -> None:
        super().__init__(
            in_size,
            out_size,
            lambda key: RGLRULayer(hidden_size, key=key, conv_size=conv_size),
            key=key,
            hidden_size=hidden_size,
            layers=layers,
            input_gate=input_gate,
            output_gate=output_gate,
            norm=norm,
            skip=skip,
            mlp_ratio=mlp_ratio,
        )
