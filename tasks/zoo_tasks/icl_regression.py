"""In-context linear regression."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

import zoo
from zoo.errors import require_positive
from zoo.models import LinearAttention
from zoo.task import Predictor
from zoo_tasks._least_squares import least_squares

_KURTOSIS = 9 / 5  # of the uniform distribution


class InContextRegression(zoo.Task):
    """Predict `y = W x` for a new `x`, from examples of a `W` that is new in every sequence.

    The tokens are `[x_t; y_t]` and then `[x; 0]`, whose target is `W x`. Entries of `x` are
    uniform with variance 1, and entries of `W` Gaussian with variance `weight_scale / x_size`.

    Args:
        pairs: The number of examples before the query.
        x_size: The size of `x`.
        y_size: The size of `y`.
        weight_scale: A factor on the variance of `W`.
        gd_steps: The number of steps of the baseline `gd-N`, beside the single step of `gd`.
    """

    pairs: int = eqx.field(static=True)
    x_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)
    in_size: int = eqx.field(static=True)
    weight_scale: float = eqx.field(static=True)
    gd_steps: int = eqx.field(static=True)
    objective = zoo.SquaredError()
    scored_suffix = 1

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        pairs: int = 12,
        x_size: int = 3,
        y_size: int = 3,
        weight_scale: float = 1.0,
        gd_steps: int = 2,
    ) -> None:
        require_positive(
            pairs=pairs, x_size=x_size, y_size=y_size, weight_scale=weight_scale, gd_steps=gd_steps
        )
        self.pairs, self.weight_scale, self.gd_steps = pairs, weight_scale, gd_steps
        self.x_size, self.out_size, self.in_size = x_size, y_size, x_size + y_size

    @property
    def learning_rate(self) -> float:
        """η*, the learning rate that minimises the expected loss after one step from zero."""
        return 1 / (self.pairs + self.x_size + _KURTOSIS - 2)

    @property
    def input_names(self) -> list[str]:
        """`x1`, `x2`, ..., then `y1`, `y2`, ..."""
        sizes = {"x": self.x_size, "y": self.out_size}
        return [f"{letter}{i + 1}" for letter, size in sizes.items() for i in range(size)]

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        weight_key, x_key = jax.random.split(key)
        # Flat draws give the same numbers, and a CPU vectorises them better.
        weight = jax.random.normal(weight_key, (self.x_size * self.out_size,))
        xs = jax.random.uniform(x_key, ((self.pairs + 1) * self.x_size,), minval=-1.0) * 3**0.5
        weight, xs = weight.reshape(self.x_size, -1), xs.reshape(-1, self.x_size)
        ys = xs @ weight * (self.weight_scale / self.x_size) ** 0.5
        is_query = jnp.arange(self.pairs + 1) == self.pairs
        inputs = jnp.concatenate([xs, jnp.where(is_query[:, None], 0, ys)], axis=1)
        return zoo.Example(inputs=inputs, targets=ys, weights=is_query.astype(xs.dtype))

    def baselines(self) -> dict[str, Predictor]:
        """Gradient descent from zero with learning rate η*, least squares, and always zero."""
        descent = {
            "gd" if steps == 1 else f"gd-{steps}": partial(self._descend, steps)
            for steps in (1, self.gd_steps)
        }
        return descent | {
            "least-squares": self._least_squares,
            "zero": lambda inputs: jnp.zeros((len(inputs), self.out_size)),
        }

    def reference(self) -> LinearAttention:
        """The attention layer whose output at the query is one gradient step."""
        read_x, read_y = np.split(np.eye(self.in_size), [self.x_size])
        return LinearAttention.from_weights(self.learning_rate * read_y, read_x, read_x)

    def demonstration(self, inputs: Float[Array, "time in"]) -> tuple[Array, Array, Array]:
        return inputs[:-1, : self.x_size], inputs[:-1, self.x_size :], inputs[-1, : self.x_size]

    def _descend(self, steps: int, inputs: Float[Array, "time in"]) -> Float[Array, "time out"]:
        xs, ys, _ = self.demonstration(inputs)
        weight = jax.lax.fori_loop(
            0,
            steps,
            lambda _, weight: weight - self.learning_rate * xs.T @ (xs @ weight - ys),
            jnp.zeros((self.x_size, self.out_size), inputs.dtype),
        )
        return self._answer(inputs, weight)

    def _least_squares(self, inputs: Float[Array, "time in"]) -> Float[Array, "time out"]:
        xs, ys, _ = self.demonstration(inputs)
        return self._answer(inputs, least_squares(xs, ys))

    def _answer(
        self, inputs: Float[Array, "time in"], weight: Float[Array, "x out"]
    ) -> Float[Array, "time out"]:
        """The prediction at the query, and zero at the unscored positions before it."""
        return jnp.pad(inputs[-1:, : self.x_size] @ weight, [(len(inputs) - 1, 0), (0, 0)])
