"""A PyTorch module as a layer: JAX holds its weights, and PyTorch itself runs it on the host.

It enters compiled code as a kernel, which makes a batch under `vmap` one call.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from zoo.errors import ZooError, summarise
from zoo.forms import explain
from zoo.forms.host import on_host
from zoo.forms.torch_runner import Runner
from zoo.forms.whole import AbstractForeign, Pass, sequence_in
from zoo.model import frozen_field, recurrent_field
from zoo.ops.kernel import Kernel, apply_kernel

# A seed travels with its sequence as a float32, which holds any number below this.
_SEEDS = 2**24


@final
class TorchLayer(AbstractForeign):
    """The module's parameters, those that it exempts from weight decay, and its random buffers."""

    parameters: dict[str, Array]
    undecayed: dict[str, Array] = recurrent_field()
    buffers: dict[str, Array] = frozen_field()
    runner: Runner = eqx.field(static=True)

    def run(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        seed = None
        if self.key is not None:
            seed = jax.random.randint(self.key, (), 0, _SEEDS).astype(jnp.float32)
        # A copy, since `custom_jvp` fails on a NumPy array that `vmap` maps inside `jit`.
        inputs = jnp.array(xs, jnp.float32, copy=True)
        return _apply(self.runner, self._vector(), inputs, seed).astype(xs.dtype)

    def unwrap(self) -> Any:
        return self.runner.load(self.runner.new(0), np.asarray(self._vector())).eval()

    def weights(self) -> dict[str, Any]:
        return self.parameters | self.undecayed

    def native_pass(
        self,
        xs: Float[ArrayLike, "batch time width"],
        cotangents: Float[ArrayLike, "batch time width"],
    ) -> Pass:
        # Another seed than the runner's instances have exposes any randomness that is not held.
        module = self.runner.load(self.runner.new(1), np.asarray(self._vector())).eval()
        inputs = torch.tensor(np.asarray(xs), requires_grad=True)
        outputs = sequence_in(module(inputs.clone()), tuple(inputs.shape))
        (outputs * torch.tensor(np.asarray(cotangents))).sum().backward()
        gradients = {
            name: (torch.view_as_real(x.grad.resolve_conj()) if x.is_complex() else x.grad)
            for name, x in module.named_parameters()
            if x.grad is not None
        }
        weights = {name: x.to_dense().float().numpy() for name, x in gradients.items()}
        of_inputs = torch.zeros_like(inputs) if inputs.grad is None else inputs.grad
        return Pass(outputs.detach().float().numpy(), of_inputs.numpy(), weights)

    def _vector(self) -> Float[Array, " values"]:
        arrays = self.weights() | jax.lax.stop_gradient(self.buffers)
        parts = [jnp.ravel(arrays[slot.name]).astype(jnp.float32) for slot in self.runner.slots]
        return jnp.concatenate([*parts, jnp.zeros(0, jnp.float32)])


def build(
    factory: Callable[..., Any], width: int, key: PRNGKeyArray, options: Mapping[str, Any]
) -> TorchLayer:
    with _needs_named():
        runner = Runner(factory, width, options)
    sizes = [math.prod(slot.shape) for slot in runner.slots]
    (vector,) = on_host(
        lambda seed: [runner.initial(int(seed))],
        [jax.ShapeDtypeStruct((sum(sizes),), jnp.float32)],
        jax.random.bits(key, dtype=jnp.uint32),
    )
    arrays = {"parameter": {}, "undecayed": {}, "buffer": {}}
    for slot, size, end in zip(runner.slots, sizes, np.cumsum(sizes), strict=True):
        arrays[slot.role][slot.name] = vector[end - size : end].reshape(slot.shape)
    return TorchLayer(width, arrays["parameter"], arrays["undecayed"], arrays["buffer"], runner)


@contextmanager
def _needs_named() -> Iterator[None]:
    """Refuse a module that lacks a GPU, with the way out. Other errors pass as they are."""
    try:
        yield
    except Exception as error:
        if explain(error) == summarise(error):
            raise
        raise ZooError(explain(error)) from error


def _call(runner: Runner, weights: Array, xs: Array, seed: Array | None, keep: bool = False) -> Any:
    """The outputs for one sequence. With a seed the module is in training mode."""
    with _needs_named():
        runner.try_out(len(xs), training=seed is not None, gradient=keep)
    options = {"runner": runner, "keep": keep}
    return apply_kernel(_KERNEL, _not_in_jax, [weights], [xs, seed], options)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(runner: Runner, weights: Array, xs: Array, seed: Array | None) -> Array:
    return _call(runner, weights, xs, seed)


@_apply.defjvp
def _apply_jvp(runner: Runner, primals: Any, tangents: Any) -> Any:
    """Only a call that is differentiated keeps PyTorch's graph for the backward pass."""
    return jax.jvp(partial(_call, runner, keep=True), primals, tangents)


def _forward(arguments: Sequence[Any], runner: Runner, keep: bool) -> Any:
    """Each sequence saves its call: the graph's ticket, the seed, the batch's size and its row."""
    weights, xs, seeds = arguments

    def run(weights: np.ndarray, xs: np.ndarray, *seeds: np.ndarray) -> list[np.ndarray]:
        seed = int(seeds[0][0]) if seeds else None
        ys, ticket = runner.forward(weights, xs, seed, keep=keep)
        calls = [(ticket, seed or 0, len(xs), row) for row in range(len(xs))]
        return [ys, np.array(calls, np.int32)]

    results = [xs, jax.ShapeDtypeStruct((len(xs), 4), jnp.int32)]
    ys, calls = on_host(run, results, weights, xs, *([] if seeds is None else [seeds]))
    return [ys], [calls]


def _backward(
    arguments: Sequence[Any], saved: Sequence[Any], cotangents: Sequence[Any], **options: Any
) -> Any:
    weights, xs, seeds = arguments
    runner: Runner = options["runner"]

    def run(weights: np.ndarray, xs: np.ndarray, calls: np.ndarray, cotangents: np.ndarray) -> Any:
        ticket, seed, size, _ = map(int, calls[0])
        if len(xs) == size:
            return runner.backward(weights, xs, cotangents, None if seeds is None else seed, ticket)
        if seeds is None:
            return runner.backward(weights, xs, cotangents, None, ticket=0)
        # Per-example gradients ask for a part of the batch. Dropout needs it in its old rows.
        rows, whole = calls[:, 3], np.repeat(xs[:1], size, axis=0)
        padded = np.zeros_like(whole)
        whole[rows], padded[rows] = xs, cotangents
        of_weights, of_inputs = runner.backward(weights, whole, padded, seed, ticket=0)
        return of_weights, of_inputs[rows]

    gradients = on_host(run, [weights, xs], weights, xs, *saved, *cotangents)
    return [*gradients, None if seeds is None else jnp.zeros_like(seeds)]


def _not_in_jax(*_arguments: Any, **_options: Any) -> NoReturn:
    raise ZooError("a PyTorch layer has only first derivatives in reverse mode.")


_KERNEL = Kernel(_forward, _backward)
