"""The classic recurrent networks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from jaxtyping import PRNGKeyArray

from zoo.layers import ElmanLayer, GateKind, GRULayer, LSTMLayer, Stack
from zoo.model import SequenceModel


class _CellStack(Stack):
    _layer: ClassVar[Callable[..., SequenceModel]]

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        key: PRNGKeyArray,
        hidden_size: int = 64,
        layers: int = 1,
        input_gate: GateKind = "none",
        output_gate: GateKind = "none",
        norm: bool = False,
        skip: bool = False,
    ) -> None:
        super().__init__(
            in_size,
            out_size,
            lambda key: type(self)._layer(hidden_size, hidden_size, key=key),
            key=key,
            hidden_size=hidden_size,
            layers=layers,
            input_gate=input_gate,
            output_gate=output_gate,
            norm=norm,
            skip=skip,
        )


class LSTM(_CellStack):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), with a forget gate."""

    _layer: ClassVar = LSTMLayer

    if TYPE_CHECKING:  # Static checkers do not see an inherited `__init__`.
        __init__ = _CellStack.__init__


class GRU(_CellStack):
    """Gated recurrent units (Cho et al. 2014)."""

    _layer: ClassVar = GRULayer

    if TYPE_CHECKING:
        __init__ = _CellStack.__init__


class Elman(_CellStack):
    """The plain tanh recurrent network (Elman 1990)."""

    _layer: ClassVar = ElmanLayer

    if TYPE_CHECKING:
        __init__ = _CellStack.__init__
