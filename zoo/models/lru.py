"""Models built on the linear recurrent unit."""

from functools import partial

from jaxtyping import PRNGKeyArray

from zoo.layers import GateKind, LRULayer, Stack


class LRU(Stack):
    """Linear recurrent units (Orvieto et al. 2023), each followed by a GLU.

    Args:
        r_min: The smallest initial modulus of λ.
        r_max: The largest initial modulus of λ.
        max_phase: The largest initial phase of λ. With 2π, in-context regression stalls.
    """

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        key: PRNGKeyArray,
        hidden_size: int = 48,
        layers: int = 1,
        input_gate: GateKind = "none",
        output_gate: GateKind = "glu",
        norm: bool = False,
        skip: bool = False,
        r_min: float = 0.0,
        r_max: float = 1.0,
        max_phase: float = 0.1,
    ) -> None:
        super().__init__(
            in_size,
            out_size,
            lambda key: LRULayer(
                hidden_size, hidden_size, key=key, r_min=r_min, r_max=r_max, max_phase=max_phase
            ),
            key=key,
            hidden_size=hidden_size,
            layers=layers,
            input_gate=input_gate,
            output_gate=output_gate,
            norm=norm,
            skip=skip,
        )


lru_inout = partial(LRU, input_gate="glu")
lru_inout.__doc__ = "Linear recurrent units with a GLU before and after each (the paper's LRU+)."

lru_mlp = partial(LRU, output_gate="mlp")
lru_mlp.__doc__ = "Linear recurrent units, each followed by an MLP of a GLU's parameter count."

lru_inout_mlp = partial(LRU, input_gate="mlp", output_gate="mlp")
lru_inout_mlp.__doc__ = "Linear recurrent units between two MLPs of a GLU's parameter count."
