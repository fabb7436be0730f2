"""The built-in models. Each is a factory `(in_size, out_size, *, key, **options)`."""

from zoo.models.attention import LinearAttention
from zoo.models.classic import GRU, LSTM, Elman
from zoo.models.gated_rnn import GatedRNN
from zoo.models.lru import LRU
from zoo.models.mamba import Mamba

__all__ = ["GRU", "LRU", "LSTM", "Elman", "GatedRNN", "LinearAttention", "Mamba"]
