"""Whole training steps, as the trainer takes them: data, gradient and AdamW."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

import zoo
from benchmarks.jax_peers import associative
from benchmarks.layers import KEY, built_in, installed, product_flops
from benchmarks.race import Contender, Row, race, with_and_without_kernels
from zoo.training import Stage
from zoo.training.batches import draw
from zoo.training.losses import batch_loss
from zoo.training.optimizers import adamw
from zoo.training.step import Span, compiled_steps, fresh_state, hyperparameters, is_small

STAGE = Stage("adamw", 300_000, batch_size=64, lr=1e-3, weight_decay=1e-4)


def step() -> Iterator[Row]:
    """`gated-rnn` on `icl-regression`, at width 80 and batch 64."""
    task = zoo.create_task("icl-regression", key=KEY)
    model = zoo.create_model("gated-rnn", task.in_size, task.out_size, key=KEY, hidden_size=80)
    batch, weights = draw(task, KEY, STAGE.batch_size), jax.tree.leaves(model)
    with zoo.ops.kernels("auto"):
        ours = compiled_step("zoo", model, task, STAGE, 500)
    contenders = [ours, _usual_loop(weights, task, batch)]
    if installed("torch"):
        contenders.append(import_module("benchmarks.torch_peers").training_loop(weights, batch, 20))
    # The input gate acts at every position, and the rest at the scored one.
    flops = product_flops(weights[:2], batch.weights.size) + product_flops(weights[2:], 64)
    yield from race("gated-rnn training step", contenders, flops)


def steps() -> Iterator[Row]:
    """Two of each built-in layer at width 64 in the backbone, on `mqar`."""
    for layer, (batch, length) in product(built_in(), ((32, 32), (16, 256))):
        task = zoo.create_task("mqar", key=KEY, length=length)
        sizes, stage = (task.in_size, task.out_size), replace(STAGE, batch_size=batch)
        options = {"conv_size": 0} if layer == "gla" else {}  # As its authors have it.
        model = zoo.create_model(layer, *sizes, key=KEY, hidden_size=64, **options)
        make = partial(compiled_step, model=model, task=task, stage=stage, steps=8)
        contenders = with_and_without_kernels(make)
        yield from race(f"{layer} training step {(batch, length, 64)}", contenders, rounds=5)


def torch_steps() -> Iterator[Row]:
    """Two PyTorch layers of width 64 in the backbone, on `mqar`."""
    if not installed("torch"):
        return
    layers, peers = (import_module(f"benchmarks.torch_{x}") for x in ("layers", "peers"))
    for layer, (batch, length) in product(layers.LAYERS, ((32, 32), (16, 256))):
        task = zoo.create_task("mqar", key=KEY, length=length)
        model = zoo.create_model("stack", task.in_size, task.out_size, key=KEY, pattern=layer)
        with zoo.ops.kernels("auto"):
            ours = compiled_step("zoo", model, task, replace(STAGE, batch_size=batch), 8)
        theirs = peers.backbone_loop(model, draw(task, KEY, batch), 8)
        yield from race(f"{layer.__name__} in PyTorch {(batch, length, 64)}", [ours, theirs])


def compiled_step(
    name: str, model: zoo.SequenceModel, task: zoo.Task, stage: Stage, steps: int
) -> Contender:
    """The trainer's own AdamW steps, so many to a call, data included."""
    span, size = Span.of(0, 0, steps), stage.batch_size
    arguments = (fresh_state(model, adamw), task, KEY, span, hyperparameters(stage), adamw, size)
    function: Any = compiled_steps(jax.default_backend(), False, is_small(model, task, size))
    began = time.perf_counter()
    compiled = function.lower(*arguments).compile()
    seconds, plan = time.perf_counter() - began, compiled.compiled.memory_analysis()
    return Contender(
        name,
        lambda: jax.block_until_ready(compiled(*arguments)),
        [eqx.filter_jit(batch_loss)(model, task, draw(task, KEY, size))],
        plan.temp_size_in_bytes + plan.output_size_in_bytes,
        seconds,
        steps,
    )


def _usual_loop(weights: list[Array], task: zoo.Task, batch: zoo.Example) -> Contender:
    """One jitted step per call, an associative scan, and outputs at every position."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(STAGE.lr, STAGE.steps), weight_decay=1e-4)

    def forward(weights: list[Array], xs: Float[Array, "time in"]) -> Float[Array, "time out"]:
        in_gate, in_value, nu, out_gate, out_value, readout = weights
        xs = jnp.pad(xs, [(0, 0), (0, 1)], constant_values=1)
        us = (xs @ in_gate.T) * (xs @ in_value.T)
        hs = associative(jnp.broadcast_to(jnp.exp(-jnp.exp(nu)), us.shape), us)
        return ((hs @ out_gate.T) * (hs @ out_value.T)) @ readout.T

    def loss(weights: list[Array], batch: zoo.Example) -> Float[Array, ""]:
        ys = jax.vmap(forward, (None, 0))(weights, batch.inputs)
        errors = 0.5 * jnp.square(ys - batch.targets).mean(-1)
        return (errors * batch.weights).sum() / batch.weights.sum()

    def update(weights: Any, state: Any, key: Array) -> tuple[Any, Any, Array]:
        key, data_key = jax.random.split(key)
        grads = jax.grad(loss)(weights, draw(task, data_key, STAGE.batch_size))
        updates, state = optimizer.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state, key

    start, began = (weights, optimizer.init(weights), KEY), time.perf_counter()
    compiled = jax.jit(update).lower(*start).compile()
    seconds, plan = time.perf_counter() - began, compiled.memory_analysis()

    def run() -> None:
        carry = start
        for _ in range(100):
            carry = compiled(*carry)
        jax.block_until_ready(carry)

    memory = plan.temp_size_in_bytes + plan.output_size_in_bytes if plan else None
    return Contender("the usual JAX loop", run, [loss(weights, batch)], memory, seconds, 100)
