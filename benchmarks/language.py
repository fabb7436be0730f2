"""Language models: packed documents, depth, and decoding."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

import zoo
from benchmarks.layers import KEY, built_in, installed
from benchmarks.race import Contender, Row, jitted, race

BATCH, LENGTH, WIDTH, BYTES = 4, 1024, 128, 256
MEAN_DOCUMENT = 128

MAMBA_130M = {"vocab_size": 50_280, "hidden_size": 768, "num_hidden_layers": 24}
PROMPT, TOKENS = 16, 64


@eqx.filter_grad
def _gradient(
    model: zoo.SequenceModel, ids: Int[Array, "batch time"], reset: Bool[Array, "batch time"] | None
) -> Float[Array, ""]:
    def logits(ids: Array, reset: Array | None) -> Array:
        return zoo.scan_masked(model, model.init_state(), ids, reset=reset)[1]

    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(logits)(ids, reset), ids).mean()


def _model(name: str, **options: Any) -> zoo.SequenceModel:
    build = eqx.filter_jit(zoo.create_model)
    return build(name, BYTES, BYTES, key=KEY, hidden_size=WIDTH, **options)


def _batch() -> tuple[Int[Array, "batch time"], Bool[Array, "batch time"]]:
    random = np.random.default_rng(0)
    ids, reset = random.integers(BYTES, size=(BATCH, LENGTH)), random.random((BATCH, LENGTH))
    return jnp.asarray(ids), jnp.asarray(reset < 1 / MEAN_DOCUMENT)


def packing() -> Iterator[Row]:
    """The gradient of two layers of each kind, without resets and with them."""
    ids, reset = _batch()
    for name in built_in():
        model = _model(name)
        for choice in ("auto", "reference"):
            with zoo.ops.kernels(choice):
                program = jax.make_jaxpr(lambda model: model(ids[0]))(model)
                contenders = [
                    jitted(label, _gradient, model, ids, own, keep=lambda _: ())
                    for label, own in (("unpacked", None), ("packed", reset))
                ]
            has_kernels = "zoo_kernel" in str(program)
            yield from race(name + (", kernels" if has_kernels else ""), contenders, rounds=5)
            if not has_kernels:
                break


def depth() -> Iterator[Row]:
    """The gradient of a hybrid: its compile time by depth, and its memory with `remat`."""
    ids, options = _batch()[0], {"pattern": "gated-deltanet+attention", "mlp": "swiglu"}
    contenders = []
    for layers, remat in ((8, False), (8, True), (32, True)):
        model = _model("stack", layers=layers, remat=remat, **options)
        label = f"{layers} layers" + (", remat" if remat else "")
        with zoo.ops.kernels("auto"):
            contenders.append(jitted(label, _gradient, model, ids, None, keep=lambda _: ()))
    yield from race(options["pattern"], contenders, rounds=3)


def decode() -> Iterator[Row]:
    """The time for a token of greedy text, from a random Mamba of the 130M shape in float32."""
    if not (installed("torch") and installed("transformers")):
        return
    torch, transformers = import_module("torch"), import_module("transformers")
    device = import_module("benchmarks.torch_peers").DEVICE
    torch.manual_seed(0)
    theirs = transformers.MambaForCausalLM(transformers.MambaConfig(**MAMBA_130M)).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = zoo.from_pretrained(folder)
    prompt, theirs = np.arange(1, PROMPT + 1), theirs.to(device)

    def by_us(model: zoo.SequenceModel, prompt: Any, steps: int) -> Array:
        with zoo.ops.kernels("auto"):
            return zoo.generate(model, prompt, steps, key=KEY, temperature=0)

    def by_them() -> np.ndarray:
        ids = torch.tensor(prompt[None], device=device)
        rule = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": -1}
        return theirs.generate(ids, **rule)[0, PROMPT:].cpu().numpy()

    def plain_call() -> np.ndarray:
        return np.asarray(by_us(ours, prompt, TOKENS))

    contenders = [
        Contender("zoo", plain_call, plain_call(), repeats=TOKENS),
        Contender("transformers", by_them, by_them(), repeats=TOKENS),
    ]
    yield from race("Mamba 130M, a token", contenders, rounds=5)
    lengths = [
        replace(jitted(f"{n} tokens", by_us, ours, prompt, n, keep=lambda _: ()), repeats=n)
        for n in (TOKENS // 2, 8 * TOKENS)
    ]
    yield from race("Mamba 130M, by length", lengths, rounds=1)
