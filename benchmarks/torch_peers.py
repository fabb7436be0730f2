"""What a researcher would write in eager PyTorch, holding our weights."""

import itertools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from benchmarks.race import Contender
from zoo import unwrap
from zoo.layers import GRULayer, LSTMLayer

torch: Any = import_module("torch")
DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"
torch.backends.cudnn.allow_tf32 = False


def _tensor(array: Any) -> Any:
    return torch.tensor(np.array(array, np.float32), device=DEVICE)


def _contender(name: str, work: Callable[[], Any], results: Any, repeats: int = 1) -> Contender:
    def run() -> None:
        for _ in range(repeats):
            work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    found = [tensor.detach().cpu().numpy().copy() for tensor in results]
    return Contender(name, run, found, _peak_memory(work), repeats=repeats)


def _peak_memory(work: Callable[[], Any]) -> int:
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def load(module: Any, weights: dict[str, Any]) -> None:
    """Set every parameter of the module, by name."""
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    module.load_state_dict({name: _tensor(w).reshape(shapes[name]) for name, w in weights.items()})


def differentiated(
    name: str, module: Any, apply: Callable[[Any], Any], xs: Float[Array, "batch time width"]
) -> Contender:
    """The mean square of the outputs, and its gradient by the inputs and the parameters."""
    inputs = _tensor(xs).requires_grad_()

    def work() -> tuple[Any, Any]:
        loss = apply(inputs).square().mean()
        return loss, torch.autograd.grad(loss, [inputs, *module.parameters()])[0]

    return _contender(name, work, work())


def cell(ours: LSTMLayer | GRULayer, xs: Float[Array, "batch time width"]) -> Contender:
    size, hidden_bias = ours.in_size, np.zeros(ours.bias.shape)
    if isinstance(ours, GRULayer):
        hidden_bias[2] = ours.candidate_bias
    name = "GRU" if isinstance(ours, GRULayer) else "LSTM"
    module = getattr(torch.nn, name)(size, size, batch_first=True).to(DEVICE)
    weights = (ours.input_weight, ours.hidden_weight, ours.bias, hidden_bias)
    load(module, dict(zip(module.state_dict(), weights, strict=True)))
    return differentiated(f"torch.nn.{name}", module, lambda inputs: module(inputs)[0], xs)


def training_loop(weights: list[Array], batch: Any, repeats: int) -> Contender:
    """The gated RNN on in-context regression, with outputs at every position."""
    params = [_tensor(weight).requires_grad_() for weight in weights]
    in_gate, in_value, nu, out_gate, out_value, readout = params
    optimizer = torch.optim.AdamW(params, lr=1e-3, weight_decay=1e-4)
    count, length, _ = batch.inputs.shape

    def loss_on(inputs: Any, targets: Any) -> Any:
        xs = torch.nn.functional.pad(inputs, (0, 1), value=1.0)
        decay, h, states = torch.exp(-torch.exp(nu)), 0, []
        for u in ((xs @ in_gate.T) * (xs @ in_value.T)).unbind(1):
            h = decay * h + u
            states.append(h)
        hs = torch.stack(states, 1)
        ys = ((hs @ out_gate.T) * (hs @ out_value.T)) @ readout.T
        return 0.5 * (ys[:, -1] - targets[:, -1]).square().mean()

    def work() -> None:
        xs = (2 * torch.rand(count, length, 3, device=DEVICE) - 1) * 3**0.5
        ys = xs @ torch.randn(count, 3, 3, device=DEVICE) / 3**0.5
        inputs = torch.cat([xs, ys], 2)
        inputs[:, -1, 3:] = 0
        optimizer.zero_grad()
        loss_on(inputs, ys).backward()
        optimizer.step()

    first = loss_on(_tensor(batch.inputs), _tensor(batch.targets))
    return _contender("eager PyTorch", work, [first], repeats)


def recall_loop(ours: Any, batch: Any) -> Contender:
    """A tied stack of DeltaNet layers on ids, with the delta rule in its parallel form.

    It reads out at the scored positions alone, and trains on one batch, so its data is free.
    """
    functional = torch.nn.functional
    model = jax.tree.map(lambda weight: _tensor(weight).requires_grad_(), ours)
    optimizer = torch.optim.AdamW(jax.tree.leaves(model), lr=3e-3, weight_decay=0)
    ids, targets = (_tensor(x).long() for x in (batch.inputs, batch.targets))
    scored = _tensor(batch.weights) > 0

    def norm(p: Any, x: Any) -> Any:
        return functional.rms_norm(x, x.shape[-1:], p.scale, p.eps)

    def stream(linear: Any, conv: Any, x: Any, heads: int) -> Any:
        x = functional.pad((x @ linear.weight.T).mT, (len(conv.kernel) - 1, 0))
        x = functional.conv1d(x, conv.kernel.T[:, None], groups=x.shape[1])
        return functional.silu(x).unflatten(1, (heads, -1)).mT

    def deltanet(p: Any, x: Any) -> Any:
        q, k, v = (stream(*pair, x, p.shape[0]) for pair in zip(p.to_qkv, p.convs, strict=True))
        q, k = (y * torch.rsqrt(y.square().sum(-1, keepdim=True) + 1e-6) for y in (q, k))
        beta = torch.sigmoid(x @ p.to_beta.weight.T).mT[..., None]
        earlier = (beta * k @ k.mT).tril(-1)
        written = torch.linalg.solve_triangular(earlier, beta * v, upper=False, unitriangular=True)
        y = (q.shape[-1] ** -0.5 * q @ k.mT).tril() @ written
        return norm(p.norm, y.transpose(1, 2)).flatten(2) @ p.to_out.weight.T

    def loss() -> Any:
        x = functional.embedding(ids, model.embedding.weight)
        for block in model.blocks:
            x = x + deltanet(block.layer.recurrence, norm(block.norm, x))
        logits = norm(model.norm, x[scored]) @ model.embedding.weight.T
        return functional.cross_entropy(logits, targets[scored])

    def work() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return _contender("eager PyTorch", work, [loss()])


def backbone_loop(ours: Any, batch: Any, repeats: int) -> Contender:
    """The backbone around the very same PyTorch layers, on ids.

    It reads out at the scored positions alone, and trains on one batch, so its data is free.
    """
    functional = torch.nn.functional
    layers = torch.nn.ModuleList(unwrap(ours)).to(DEVICE).train()
    embedding = ours.embedding.weight
    arrays = (embedding[:, :-1].T, embedding[:, -1], ours.readout.weight, ours.readout.bias)
    arrays += (ours.norm.scale, *(block.norm.scale for block in ours.blocks))
    params = [_tensor(array).contiguous().requires_grad_() for array in arrays]
    table, constant, readout, bias, last_scale, *scales = params
    optimizer = torch.optim.AdamW([*params, *layers.parameters()], lr=1e-3, weight_decay=1e-4)
    ids, targets = (_tensor(x).long() for x in (batch.inputs, batch.targets))
    scored = _tensor(batch.weights) > 0

    def norm(x: Any, scale: Any) -> Any:
        return functional.rms_norm(x, x.shape[-1:], scale, ours.norm.eps)

    def loss() -> Any:
        x = functional.embedding(ids, table) + constant
        for layer, scale in zip(layers, scales, strict=True):
            x = x + layer(norm(x, scale))[0]
        logits = functional.linear(norm(x[scored], last_scale), readout, bias)
        return functional.cross_entropy(logits, targets[scored])

    def work() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return _contender("eager PyTorch", work, [loss()], repeats)
