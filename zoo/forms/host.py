"""Calling a function of NumPy arrays from compiled code.

`jax.pure_callback` turns its arguments into JAX arrays first. That costs time at every call, and
the copy may wait for a thread of the very pool that is running the callback.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, ArrayLike


def on_host(
    function: Callable[..., Sequence[np.ndarray]],
    results: Sequence[jax.ShapeDtypeStruct | Array],
    *arguments: ArrayLike,
) -> Sequence[Array]:
    """Compute `function(*arguments)`, whose results have the shapes and types of `results`.

    The function must copy any argument that it keeps. Under `vmap` it is called once for each item.
    """
    shapes = tuple(ShapedArray(x.shape, x.dtype) for x in results)
    return _call.bind(*arguments, function=function, shapes=shapes)


def _eager(*arguments: Any, function: Any, shapes: Any) -> list[Array]:
    return [jnp.asarray(result) for result in function(*map(np.asarray, arguments))]


def _lower(context: Any, *operands: Any, function: Any, shapes: Any) -> Any:
    signature = context.avals_in, context.avals_out
    return mlir.emit_python_callback(
        context, function, None, operands, *signature, has_side_effect=False, returns_token=False
    )[0]


def _batch(arguments: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    def one(mapped: dict[int, Array]) -> Sequence[Array]:
        return _call.bind(*(mapped.get(i, x) for i, x in enumerate(arguments)), **params)

    mapped = {i: jnp.moveaxis(arguments[i], n, 0) for i, n in enumerate(axes) if n is not None}
    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


_call = Primitive("zoo_on_host")
_call.multiple_results = True
_call.def_impl(_eager)
_call.def_abstract_eval(lambda *_, function, shapes: shapes)
mlir.register_lowering(_call, _lower)
batching.primitive_batchers[_call] = _batch
