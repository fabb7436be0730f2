"""A plugin's kernel as a JAX function that takes every transformation.

The kernel gives the value and the first reverse-mode derivative. Forward mode and every further
derivative differentiate the op's reference instead. Each primitive here has one batch axis, into
which `vmap` merges its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Arrays: TypeAlias = Sequence[Array]
Arguments: TypeAlias = Sequence[Array | None]
Tangents: TypeAlias = Sequence[Array | ad.Zero]


@dataclass(frozen=True)
class Kernel:
    """A fast form of one op, in float32. docs/plugins.md lists each op's arguments.

    Weights come as they are. Every other array, in or out, has a leading batch axis.

    Attributes:
        forward: `(arguments, **options) -> (outputs, saved)`, all three sequences of arrays.
        backward: `(arguments, saved, cotangents, **options)` to each argument's gradient.
        platform: Where it runs.
    """

    forward: Callable[..., tuple[Arrays, Arrays]]
    backward: Callable[..., Sequence[Any]]
    platform: str = "cpu"


@dataclass(frozen=True)
class _Use:
    """One use of a kernel, but for its arrays. `given` marks the arguments that are not `None`."""

    kernel: Kernel
    reference: Callable[..., Arrays]
    options: tuple[tuple[str, Any], ...]
    given: tuple[bool, ...]
    weights: int

    @property
    def count(self) -> int:
        return sum(self.given)

    def spread(self, arrays: Arrays) -> Arguments:
        rest = iter(arrays)
        return [next(rest) if given else None for given in self.given]

    def plain(self, *arrays: Array) -> list[Array]:
        def one(*inputs: Array) -> list[Array]:
            arguments = self.spread((*arrays[: self.weights], *inputs))
            return list(self.reference(*arguments, **dict(self.options)))

        return jax.vmap(one)(*arrays[self.weights :])


def apply_kernel(
    kernel: Kernel,
    reference: Callable[..., Arrays],
    weights: Arguments,
    inputs: Arguments,
    options: dict[str, Any],
) -> Arrays:
    """What `reference(*weights, *inputs, **options)` returns."""
    given = tuple(x is not None for x in (*weights, *inputs))
    use = _Use(kernel, reference, tuple(options.items()), given, sum(given[: len(weights)]))
    arrays = [x for x in weights if x is not None] + [x[None] for x in inputs if x is not None]
    outputs = len(_shapes(use, *map(_shape, arrays))[0])
    return [y[0] for y in _forward.bind(*arrays, use=use)[:outputs]]


def _shape(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _run_forward(use: _Use, *arrays: Array) -> tuple[Arrays, Arrays]:
    return use.kernel.forward(use.spread(arrays), **dict(use.options))


def _shapes(use: _Use, *arrays: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Of the outputs, and of what is saved. A jitted function keeps its traces."""
    return _jitted_forward.eval_shape(use, *map(_shape, arrays))


_jitted_forward = jax.jit(_run_forward, static_argnums=0)


def _split(use: _Use, arrays: Arrays) -> tuple[Arrays, Arrays, Arrays]:
    """A derivative's operands: the arguments, what was saved, and tangents or cotangents."""
    end = use.count + len(_shapes(use, *arrays[: use.count])[1])
    return arrays[: use.count], arrays[use.count : end], arrays[end:]


def _outputs_and_saved(*arrays: Array, use: _Use) -> Arrays:
    outputs, saved = _run_forward(use, *arrays)
    return [*outputs, *saved]


def _plain_tangents(*arrays: Array, use: _Use) -> Arrays:
    arguments, _, tangents = _split(use, arrays)
    return jax.jvp(use.plain, tuple(arguments), tuple(tangents))[1]


def _plain_gradients(*arrays: Array, use: _Use) -> Arrays:
    arguments, _, cotangents = _split(use, arrays)
    return list(jax.vjp(use.plain, *arguments)[1](list(cotangents)))


def _gradients(*arrays: Array, use: _Use) -> Arrays:
    arguments, saved, cotangents = _split(use, arrays)
    found = use.kernel.backward(use.spread(arguments), saved, cotangents, **dict(use.options))
    return [gradient for gradient, given in zip(found, use.given, strict=True) if given]


def _forward_jvp(arrays: Arrays, tangents: Tangents, *, use: _Use) -> tuple[Arrays, Tangents]:
    results, count = _forward.bind(*arrays, use=use), len(_shapes(use, *arrays)[0])
    saved, tangents = results[count:], [ad.instantiate_zeros(x) for x in tangents]
    # What is saved needs no tangent, since the derivatives of its readers do not read it.
    unmoved = [ad.Zero(jax.typeof(x)) for x in saved]
    return results, [*_tangent.bind(*arrays, *saved, *tangents, use=use), *unmoved]


def _plain_jvp(
    plain: Callable[..., Arrays], arrays: Arrays, tangents: Tangents, *, use: _Use
) -> Any:
    moves = tuple(ad.instantiate_zeros(x) for x in tangents)
    return jax.jvp(partial(plain, use=use), tuple(arrays), moves)


def _transpose(cotangents: Tangents, *arrays: Any, use: _Use) -> Sequence[Array | None]:
    known, tangents = arrays[: -use.count], arrays[-use.count :]
    gradients = _gradient.bind(*known, *map(ad.instantiate_zeros, cotangents), use=use)
    pairs = zip(gradients, tangents, strict=True)
    return [*[None] * len(known), *(g if ad.is_undefined_primal(x) else None for g, x in pairs)]


def _linear_transpose(cotangents: Tangents, *arrays: Any, use: _Use) -> Sequence[Array | None]:
    """A `custom_jvp` rule may apply an op to tangents. It is linear in those, so 0 will do."""
    point = [jnp.zeros_like(x.aval) if ad.is_undefined_primal(x) else x for x in arrays]
    count = len(_shapes(use, *point)[0])
    saved = _forward.bind(*point, use=use)[count:]
    return _transpose(cotangents[:count], *point, *saved, *arrays, use=use)[-use.count :]


def _batch(primitive: Primitive, arrays: Arrays, axes: Sequence[Any], *, use: _Use) -> Any:
    shared = set(range(use.weights))
    if primitive is _tangent:
        shared |= {len(arrays) - use.count + index for index in shared}
    own = {i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    size = len(next(iter(own.values())))

    def one(own: dict[int, Array]) -> Arrays:
        return primitive.bind(*(own.get(i, x) for i, x in enumerate(arrays)), use=use)

    # A kernel has one set of weights, and sums their gradient over its batch.
    if shared & own.keys() or (shared and primitive is _gradient):
        results = jax.lax.map(one, own)
    else:
        whole = {
            i: own[i] if i in own else jax.lax.broadcast(x, (size,))
            for i, x in enumerate(arrays)
            if i not in shared
        }
        inner = next(iter(whole.values())).shape[1]
        results = one({i: jax.lax.collapse(x, 0, 2) for i, x in whole.items()})
        results = [y.reshape(size, inner, *y.shape[1:]) for y in results]
    return results, [0] * len(results)


def _primitive(
    name: str, function: Callable[..., Arrays], shapes: Callable[[_Use, Arrays], Sequence[Any]]
) -> Primitive:
    primitive = Primitive(f"zoo_kernel_{name}")
    primitive.multiple_results = True
    primitive.def_impl(function)
    primitive.def_abstract_eval(
        lambda *arrays, use: [ShapedArray(x.shape, x.dtype) for x in shapes(use, arrays)]
    )
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=True))
    batching.primitive_batchers[primitive] = partial(_batch, primitive)
    return primitive


_forward = _primitive(
    "forward", _outputs_and_saved, lambda use, arrays: jax.tree.leaves(_shapes(use, *arrays))
)
_tangent = _primitive(
    "tangent", _plain_tangents, lambda use, arrays: _shapes(use, *arrays[: use.count])[0]
)
_gradient = _primitive("gradient", _gradients, lambda use, arrays: arrays[: use.count])

ad.primitive_jvps[_forward] = _forward_jvp
ad.primitive_jvps[_tangent] = partial(_plain_jvp, _plain_tangents)
ad.primitive_jvps[_gradient] = partial(_plain_jvp, _plain_gradients)
ad.primitive_transposes[_forward] = _linear_transpose
ad.primitive_transposes[_tangent] = _transpose
