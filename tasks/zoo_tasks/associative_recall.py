"""Recalling the value that came with a key."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

import zoo
from zoo.errors import require_positive
from zoo.models import LinearAttention
from zoo.task import Predictor


class AssociativeRecall(zoo.Task):
    """Read key-value pairs, then name the value of one key.

    The tokens are `[onehot(key); onehot(value)]`, each key and each value once, and then
    `[onehot(key); 0]`.

    Args:
        pairs: The number of pairs, and so of keys and of values.
    """

    in_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)
    objective = zoo.CrossEntropy()
    scored_suffix = 1

    def __init__(self, *, key: PRNGKeyArray, pairs: int = 8) -> None:
        require_positive(pairs=pairs)
        self.in_size, self.out_size = 2 * pairs, pairs

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        pairs = self.out_size
        order_key, query_key = jax.random.split(key)
        keys, values = jax.random.uniform(order_key, (2, pairs)).argsort(axis=1)
        asked = jax.random.randint(query_key, (1,), 0, pairs)
        keys, values = (jnp.concatenate([tokens, tokens[asked]]) for tokens in (keys, values))
        shown = jax.nn.one_hot(values, pairs).at[-1].set(0)
        inputs = jnp.concatenate([jax.nn.one_hot(keys, pairs), shown], axis=1)
        return zoo.Example(inputs, values, weights=jnp.zeros(pairs + 1).at[-1].set(1))

    def offers(self, inputs: Float[Array, "time in"]) -> Int[Array, " time"]:
        return inputs[:, self.out_size :].argmax(1).at[-1].set(-1)

    def training_defaults(self) -> dict[str, dict[str, float]]:
        return {"general": {"steps": 2000}}

    def baselines(self) -> dict[str, Predictor]:
        """The same probability for every value."""
        return {"chance": lambda inputs: jnp.zeros((len(inputs), self.out_size))}

    def reference(self) -> LinearAttention:
        """The attention layer whose output at the query is the one-hot value."""
        read_key, read_value = np.split(np.eye(self.in_size), 2)
        return LinearAttention.from_weights(read_value, read_key, read_key)
