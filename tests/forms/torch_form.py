"""The recurrence of `jax_forms.py` in PyTorch, with a Python loop and writes in place."""

import torch
from torch import nn


class Torch(nn.Module):
    def __init__(self, width, gain: float = 1.0, dropout_rate: float = 0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5)
        self.nu = nn.Parameter(torch.linspace(-1, 3, width))
        self.gain, self.drop = gain, nn.Dropout(dropout_rate)

    def forward(self, x, state=None, **_):
        a, h, ys = torch.sigmoid(self.nu), 0, torch.zeros_like(x)
        for t, u in enumerate(torch.tanh(self.drop(x) @ self.weight).unbind(1)):
            h = a * h + (1 - a) * u
            ys[:, t] = self.gain * h
        return ys, h
