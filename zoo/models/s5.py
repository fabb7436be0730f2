"""The S5 model."""

from jaxtyping import PRNGKeyArray

from zoo.layers import GateKind, S5Layer, Stack


class S5(Stack):
    """One diagonal state space per layer, started from HiPPO (Smith et al. 2023).

    Args:
        state_size: The number of complex modes; each stands for a conjugate pair.
        dt_min: The smallest initial step size Δ.
        dt_max: The largest initial step size Δ.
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
        output_gate: GateKind = "glu",
        norm: bool = True,
        skip: bool = True,
        mlp_ratio: int = 0,
        state_size: int = 32,
        dt_min: float = 1e-3,
        dt_max: float = 1e-1,
    ) -> None:
        super().__init__(
            in_size,
            out_size,
            lambda key: S5Layer(hidden_size, state_size, key=key, dt_min=dt_min, dt_max=dt_max),
            key=key,
            hidden_size=hidden_size,
            layers=layers,
            input_gate=input_gate,
            output_gate=output_gate,
            norm=norm,
            skip=skip,
            mlp_ratio=mlp_ratio,
        )
