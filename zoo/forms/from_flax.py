"""A Flax NNX module as a layer: split into its graph and its arrays, and merged for each call."""

from collections.abc import Callable, Mapping
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from zoo.errors import ZooError
from zoo.forms.whole import AbstractForeign, Pass, mode_arguments, sequence_in, updated_in_training
from zoo.model import frozen_field


@final
class FlaxLayer(AbstractForeign):
    """Each `nnx.Param` trains, other variables are kept, and random streams follow the key.

    Attributes:
        graph: The module without its state.
        layout: The structure of that state.
        names: The name of each of its arrays.
        streams: The name, shape and type of each array that belongs to a random stream.
    """

    parameters: dict[str, Array]
    buffers: dict[str, Array] = frozen_field()
    graph: Any = eqx.field(static=True)
    layout: Any = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    streams: tuple[tuple[str, jax.ShapeDtypeStruct], ...] = eqx.field(static=True)

    def run(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        ys, written = self._outputs_and_writes(xs)
        if written:
            self._refuse_changes(xs.shape)
        return ys

    def unwrap(self) -> Any:
        return self._merged(None)

    def weights(self) -> dict[str, Any]:
        return self.parameters

    def native_pass(
        self,
        xs: Float[ArrayLike, "batch time width"],
        cotangents: Float[ArrayLike, "batch time width"],
    ) -> Pass:
        def product(module: Any, xs: Array) -> tuple[Array, Array]:
            ys = _call(module, xs, None)
            return (ys * cotangents).sum(), ys

        gradient = nnx.jit(nnx.grad(product, argnums=(0, 1), has_aux=True))
        (of_module, of_inputs), ys = gradient(self.unwrap(), jnp.asarray(xs))
        return Pass(ys, of_inputs, _arrays(of_module))

    def _outputs_and_writes(
        self, xs: Float[ArrayLike, "time width"]
    ) -> tuple[Float[Array, "time width"], dict[str, Any]]:
        """The outputs, and the new value of each buffer that the call assigns to."""
        module = self._merged(self.key)
        before = _arrays(nnx.state(module))
        ys = _call(module, jnp.asarray(xs)[None], self.key)
        after = _arrays(nnx.state(module))
        return ys[0], {
            name: after[name] for name in self.buffers if after[name] is not before[name]
        }

    def _refuse_changes(self, shape: tuple[int, ...]) -> None:
        """Flax's transforms assign to every variable, so only a run on numbers shows a change."""
        random = np.random.default_rng(0)

        def made_up(x: Any) -> Any:
            if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                return jax.random.key(0)
            return np.asarray(random.random(x.shape), x.dtype)

        with jax.ensure_compile_time_eval():
            layer, xs = jax.tree.map(made_up, self), random.random(shape, np.float32)
            _, written = jax.jit(FlaxLayer._outputs_and_writes)(layer, xs)
        for name, value in written.items():
            if not np.array_equal(value, layer.buffers[name]):
                raise updated_in_training(name)

    def _merged(self, key: PRNGKeyArray | None) -> Any:
        arrays = {name: jnp.asarray(x) for name, x in (self.parameters | self.buffers).items()}
        keys = jax.random.split(_or_fixed(key), len(self.streams))
        for (name, like), own in zip(self.streams, keys, strict=True):
            is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
            arrays[name] = jax.random.split(own, like.shape) if is_key else jnp.zeros_like(like)
        module = nnx.merge(self.graph, self.layout.unflatten(arrays[name] for name in self.names))
        if key is None:
            module.eval()
        else:
            module.train()
        return module


def build(
    factory: Callable[..., Any], width: int, key: PRNGKeyArray, options: Mapping[str, Any]
) -> FlaxLayer:
    module = factory(width, rngs=nnx.Rngs(key), **options)
    if not isinstance(module, nnx.Module):
        raise ZooError(
            f"it takes rngs, so it must give an nnx.Module, not {type(module).__name__}."
        )
    # Flax counts a bare array among a module's state, but under `jit` takes it for a setting.
    for node in [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Pytree)]:
        for name, value in list(vars(node).items()):
            if isinstance(value, jax.Array):
                setattr(node, name, nnx.data(value))
    graph, state = nnx.split(module)
    parameters, streams, buffers = map(_arrays, nnx.state(module, nnx.Param, nnx.RngState, ...))
    return FlaxLayer(
        width,
        parameters=parameters,
        buffers=buffers,
        graph=graph,
        layout=jax.tree.structure(state),
        names=tuple(_arrays(state)),
        streams=tuple(
            (name, jax.ShapeDtypeStruct(x.shape, x.dtype)) for name, x in streams.items()
        ),
    )


def _call(
    module: Any, xs: Float[Array, "batch time width"], key: PRNGKeyArray | None
) -> Float[Array, "batch time width"]:
    own = jax.random.fold_in(_or_fixed(key), 2**31 - 1)  # No stream of the module has this index.
    arguments = mode_arguments(module.__call__, key is not None, rngs=nnx.Rngs(own))
    return sequence_in(module(xs, **arguments), xs.shape)


def _or_fixed(key: PRNGKeyArray | None) -> PRNGKeyArray:
    return jax.random.key(0) if key is None else key


def _arrays(state: Any) -> dict[str, Any]:
    """The arrays of a module's state, in order, by names such as `gate.kernel`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
