"""The transformer."""

from jaxtyping import PRNGKeyArray

from zoo.layers import GateKind, SoftmaxAttention, Stack


class Transformer(Stack):
    """Causal softmax attention with rotary positions and MLP blocks (Vaswani et al. 2017).

    Args:
        heads: The number of heads.
        capacity: The most positions that the cache holds, and so the longest sequence.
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
        mlp_ratio: int = 2,
        heads: int = 2,
        capacity: int = 512,
    ) -> None:
        super().__init__(
            in_size,
            out_size,
            lambda key: SoftmaxAttention(hidden_size, key=key, heads=heads, capacity=capacity),
            key=key,
            hidden_size=hidden_size,
            layers=layers,
            input_gate=input_gate,
            output_gate=output_gate,
            norm=norm,
            skip=skip,
            mlp_ratio=mlp_ratio,
        )
