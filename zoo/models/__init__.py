"""The built-in models. Each is a factory `(in_size, out_size, *, key, **options)`."""

from zoo.models.attention import LinearAttention
from zoo.models.classic import GRU, LSTM, Elman
from zoo.models.gated_rnn import GatedRNN
from zoo.models.lru import LRU
from zoo.models.mamba import Mamba
from zoo.models.matrix_state import GLA, DeltaNet, GatedDeltaNet, Mamba2
from zoo.models.rg_lru import RGLRU
from zoo.models.s5 import S5
from zoo.models.transformer import Transformer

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
