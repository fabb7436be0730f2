"""Layers as a researcher would write them in PyTorch: a fused op, attention, and a Python loop."""

from typing import Any

import torch
from torch import nn


class LSTM(nn.LSTM):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, batch_first=True)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int = 2) -> None:
        super().__init__()
        self.to_qkv, self.to_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads = heads

    def forward(self, x: Any) -> tuple[Any]:
        q, k, v = self.to_qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return (self.to_out(y.transpose(1, 2).flatten(2)),)


class Loop(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 2 * width)

    def forward(self, x: Any) -> tuple[Any, Any]:
        gates, values = self.project(x).chunk(2, dim=2)
        h, hs = torch.zeros_like(x[:, 0]), []
        for gate, value in zip(gates.sigmoid().unbind(1), values.unbind(1), strict=True):
            h = torch.lerp(h, value, gate)
            hs.append(h)
        return torch.stack(hs, 1), h


LAYERS = (LSTM, Attention, Loop)
