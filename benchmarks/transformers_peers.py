"""The pure-PyTorch mixers in `transformers`, which a CPU user has today, holding our weights."""

from importlib import import_module
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from benchmarks.race import Contender
from benchmarks.torch_peers import DEVICE, differentiated, load
from zoo.layers import GatedDeltaNetLayer, Mamba2Layer, MambaLayer

transformers: Any = import_module("transformers")


def mixer(ours: Any, xs: Float[Array, "batch time width"]) -> Contender:
    """Their module for one of our `MambaLayer`, `Mamba2Layer` and `GatedDeltaNetLayer`."""
    build = {MambaLayer: _mamba, Mamba2Layer: _mamba2, GatedDeltaNetLayer: _gated_delta}[type(ours)]
    module, weights = build(ours, xs.shape[1])
    load(module.to(DEVICE), weights)
    return differentiated("transformers", module, module, xs)


def _modeling(name: str) -> Any:
    return import_module(f"transformers.models.{name}.modeling_{name}")


def _stacked(*linears: Any) -> np.ndarray:
    return np.concatenate([linear.weight for linear in linears])


def _taps(*convs: Any) -> np.ndarray:
    return np.concatenate([conv.kernel.T for conv in convs])


def _mamba(p: MambaLayer, _length: int) -> tuple[Any, dict[str, Any]]:
    config = transformers.MambaConfig(hidden_size=p.in_size, state_size=len(p.a_log))
    return _modeling("mamba").MambaMixer(config, 0), {
        "in_proj.weight": _stacked(p.to_inner, p.to_side),
        "conv1d.weight": _taps(p.conv),
        "conv1d.bias": p.conv.bias,
        "x_proj.weight": _stacked(p.dt_down, p.to_b, p.to_c),
        "dt_proj.weight": p.dt_up.weight,
        "dt_proj.bias": p.dt_bias,
        "A_log": p.a_log.T,
        "D": p.d,
        "out_proj.weight": p.to_out.weight,
    }


def _mamba2(p: Mamba2Layer, length: int) -> tuple[Any, dict[str, Any]]:
    """In chunks of at most 32, since the default of 256 would pad a short sequence eightfold."""
    heads, modes, size = p.shape
    sizes = {"num_heads": heads, "head_dim": size, "state_size": modes, "n_groups": 1}
    config = transformers.Mamba2Config(hidden_size=p.in_size, chunk_size=min(length, 32), **sizes)
    return _modeling("mamba2").Mamba2Mixer(config, 0), {
        "in_proj.weight": _stacked(p.to_side, *p.to_qkv[::-1], p.decay.to_step),
        "conv1d.weight": _taps(*p.convs[::-1]),
        "conv1d.bias": np.concatenate([np.asarray(conv.bias) for conv in p.convs[::-1]]),
        "dt_bias": p.decay.dt_bias,
        "A_log": p.decay.a_log,
        "D": p.d,
        "norm.weight": p.norm.scale,
        "out_proj.weight": p.to_out.weight,
    }


def _gated_delta(p: GatedDeltaNetLayer, _length: int) -> tuple[Any, dict[str, Any]]:
    heads, key_size, value_size = p.shape
    config = transformers.Qwen3NextConfig(
        hidden_size=p.in_size,
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=key_size,
        linear_value_head_dim=value_size,
        rms_norm_eps=p.norm.eps,
    )

    def by_head(*linears: Any) -> np.ndarray:
        return np.concatenate([x.weight.reshape(heads, -1, p.in_size) for x in linears], 1)

    return _modeling("qwen3_next").Qwen3NextGatedDeltaNet(config, 0), {
        "in_proj_qkvz.weight": by_head(*p.to_qkv, p.to_side),
        "in_proj_ba.weight": by_head(p.to_beta, p.decay.to_step),
        "conv1d.weight": _taps(*p.convs),
        "dt_bias": p.decay.dt_bias,
        "A_log": p.decay.a_log,
        "norm.weight": p.norm.scale,
        "out_proj.weight": p.to_out.weight,
    }
