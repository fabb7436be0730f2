"""The Mamba model."""

from jaxtyping import PRNGKeyArray

from zoo.layers import GateKind, MambaLayer, Stack


class Mamba(Stack):
    """Mamba blocks (Gu and Dao 2023): a selective state space behind a short convolution.

    Args:
        state_size: The number of state values per inner channel.
        expand: The number of inner channels per unit of width.
        conv_size: How many positions the convolution sees.
        dt_min: The smallest initial step size Δ.
        dt_max: The largest initial step size Δ.
    """

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        key: PRNGKeyArray,
        hidden_size: int = 32,
        layers: int = 1,
        input_gate: GateKind = "none",
        output_gate: GateKind = "none",
        norm: bool = False,
        skip: bool = False,
        state_size: int = 16,
        expand: int = 2,
        conv_size: int = 4,
        dt_min: float = 1e-3,
        dt_max: float = 1e-1,
    ) -> None:
        super().__init__(
            in_size,
            out_size,
            lambda key: MambaLayer(
                hidden_size,
                key=key,
                state_size=state_size,
                expand=expand,
                conv_size=conv_size,
                dt_min=dt_min,
                dt_max=dt_max,
            ),
            key=key,
            hidden_size=hidden_size,
            layers=layers,
            input_gate=input_gate,
            output_gate=output_gate,
            norm=norm,
            skip=skip,
        )
