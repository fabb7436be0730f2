"""In-context learning of function classes."""

from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

import zoo
from zoo.errors import require_choice, require_positive
from zoo.task import Predictor
from zoo_tasks._least_squares import least_squares, running_ridge
from zoo_tasks._tokens import distinct, require

FunctionClass = Literal["linear", "noisy", "sparse", "relu", "tree"]
Points: TypeAlias = Float[Array, "points size"]
Values: TypeAlias = Float[Array, " points"]
Seen: TypeAlias = Bool[Array, " points"]
Query: TypeAlias = Float[Array, " size"]
Scalar: TypeAlias = Float[Array, ""]


class InContextFunctions(zoo.Task):
    """Predict `f(x)` from earlier examples of an `f` new in every sequence (Garg et al. 2022).

    Tokens alternate `x ~ N(0, I)` and `[f(x), 0, ...]`, and every `x` is scored, so position `2k`
    shows the error after `k` examples.

    Args:
        function: `linear` is `w·x` with `w ~ N(0, I)`; `noisy` adds noise to it; `sparse` keeps
            a few entries of `w`; `relu` is a two-layer network; `tree` a decision tree on signs.
        size: The size d of `x`.
        points: The number of `x` in a sequence.
        noise: The noise's standard deviation, for `noisy`.
        sparsity: How many entries of `w` are not zero, for `sparse`.
        relu_size: The number of hidden units, for `relu`.
        depth: The tree's depth, for `tree`.
        ridge: The penalty of the baseline `ridge`. With `noise²` it is optimal on `noisy`.
    """

    function: FunctionClass = eqx.field(static=True)
    in_size: int = eqx.field(static=True)
    points: int = eqx.field(static=True)
    noise: float = eqx.field(static=True)
    sparsity: int = eqx.field(static=True)
    relu_size: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    ridge: float = eqx.field(static=True)
    out_size = 1
    objective = zoo.SquaredError()
    position_label = "examples seen"

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        function: FunctionClass = "linear",
        size: int = 5,
        points: int = 16,
        noise: float = 1.0,
        sparsity: int = 3,
        relu_size: int = 100,
        depth: int = 4,
        ridge: float = 1.0,
    ) -> None:
        require_choice("function", function, get_args(FunctionClass))
        require_positive(
            size=size, points=points, sparsity=sparsity, relu_size=relu_size, ridge=ridge
        )
        require(noise >= 0, "noise must not be negative", noise=noise)
        require(1 <= depth <= 16, "depth must be between 1 and 16", depth=depth)
        rule = "sparsity must be at most size"
        require(function != "sparse" or sparsity <= size, rule, sparsity=sparsity, size=size)
        self.function, self.in_size, self.points, self.noise = function, size, points, noise
        self.sparsity, self.relu_size, self.depth, self.ridge = sparsity, relu_size, depth, ridge

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        x_key, function_key = jax.random.split(key)
        xs = jax.random.normal(x_key, (self.points, self.in_size))
        ys = self._evaluate(function_key, xs)[:, None]
        tokens = jnp.stack([xs, jnp.pad(ys, [(0, 0), (0, self.in_size - 1)])], axis=1)
        is_x = jnp.tile(jnp.array([1.0, 0.0]), self.points)[:-1]
        targets = jnp.repeat(ys, 2, axis=0)[:-1] * is_x[:, None]
        return zoo.Example(tokens.reshape(-1, self.in_size)[:-1], targets, is_x)

    def _evaluate(self, key: PRNGKeyArray, xs: Points) -> Values:
        first, second = jax.random.split(key)
        if self.function == "relu":
            hidden = jax.nn.relu(xs @ jax.random.normal(first, (self.in_size, self.relu_size)))
            return (
                hidden @ jax.random.normal(second, (self.relu_size,)) * (2 / self.relu_size) ** 0.5
            )
        if self.function == "tree":
            leaves = 2**self.depth
            tested = jax.random.randint(first, (leaves,), 0, self.in_size)
            node = jnp.ones(self.points, int)
            for _ in range(self.depth):
                node = 2 * node + (xs[jnp.arange(self.points), tested[node]] > 0).astype(int)
            return jax.random.normal(second, (leaves,))[node - leaves]
        weight = jax.random.normal(first, (self.in_size,))
        if self.function == "sparse":
            kept = distinct(second, self.sparsity, range(self.in_size))
            return xs[:, kept] @ weight[kept]
        noise = self.noise if self.function == "noisy" else 0.0
        return xs @ weight + noise * jax.random.normal(second, (self.points,))

    def demonstration(self, inputs: Float[Array, "time size"]) -> tuple[Array, Array, Array]:
        return inputs[:-1:2], inputs[1::2, :1], inputs[-1]

    def training_defaults(self) -> dict[str, dict[str, float]]:
        return {"general": {"batch_size": 32}}

    def baselines(self) -> dict[str, Predictor]:
        """Estimators fitted anew, at each `x`, to the examples before it."""
        estimators = {
            "least-squares": partial(_refit, _least_squares),
            "ridge": partial(running_ridge, penalty=self.ridge),
            "3-nearest": partial(_refit, _nearest),
            "averaging": partial(_refit, _averaging),
            "zero": lambda _xs, ys: jnp.zeros_like(ys),
        }
        return {name: partial(_in_context, estimator) for name, estimator in estimators.items()}


def _in_context(
    estimate: Callable[[Points, Values], Values], inputs: Float[Array, "time size"]
) -> Float[Array, "time 1"]:
    """`estimate` predicts each value from the examples before it."""
    predictions = estimate(inputs[::2], jnp.pad(inputs[1::2, 0], (0, 1)))
    return jnp.repeat(predictions, 2)[:-1, None]


def _refit(
    estimate: Callable[[Points, Values, Seen, Query], Scalar], xs: Points, ys: Values
) -> Values:
    """`estimate` gets the examples with those not yet seen set to zero."""

    def at(seen: Seen, query: Query) -> Scalar:
        return estimate(jnp.where(seen[:, None], xs, 0), jnp.where(seen, ys, 0), seen, query)

    return jax.vmap(at)(jnp.tri(len(xs), k=-1, dtype=bool), xs)


def _least_squares(xs: Points, ys: Values, _seen: Seen, query: Query) -> Scalar:
    return query @ least_squares(xs, ys[:, None])[:, 0]


def _nearest(xs: Points, ys: Values, seen: Seen, query: Query) -> Scalar:
    closeness = jnp.where(seen, -jnp.square(xs - query[None]).sum(1), -jnp.inf)
    nearest = jax.lax.top_k(closeness, min(3, len(xs)))[1]
    return ys[nearest].sum() / jnp.clip(seen.sum(dtype=ys.dtype), 1, 3)


def _averaging(xs: Points, ys: Values, seen: Seen, query: Query) -> Scalar:
    return query @ (xs.T @ ys) / jnp.maximum(seen.sum(dtype=ys.dtype), 1)
