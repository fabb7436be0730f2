"""In-context recall in which keys and values are several tokens long."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

import zoo
from zoo.errors import require_positive
from zoo_tasks._tokens import TokenTask, distinct, require


class FuzzyRecall(TokenTask):
    """Recall values whose keys and values span several tokens, after MAD (Poli et al. 2024).

    A key is `key_length` distinct key tokens, and its value 1 to `value_length` distinct value
    tokens. Pairs follow each other without separators, after padding. When a key has come before,
    each token of its value is the target at the position before it. The last pair always repeats
    an earlier one.

    Args:
        vocab_size: Key tokens, then value tokens, then one padding token.
        length: The number of positions. There are `length // (key_length + value_length)` pairs.
        key_length: The number of tokens in a key.
        value_length: The most tokens in a value.
    """

    length: int = eqx.field(static=True)
    key_length: int = eqx.field(static=True)
    value_length: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        vocab_size: int = 16,
        length: int = 48,
        key_length: int = 2,
        value_length: int = 2,
    ) -> None:
        require_positive(key_length=key_length, value_length=value_length)
        spans = {"key_length": key_length, "value_length": value_length}
        rule = "length must hold two pairs, 2 × (key_length + value_length)"
        require(length >= 2 * (key_length + value_length), rule, length=length, **spans)
        rule = "(vocab_size - 1) // 2 must be at least 2, key_length and value_length"
        half = (vocab_size - 1) // 2
        require(half >= max(2, key_length, value_length), rule, vocab_size=vocab_size, **spans)
        self.in_size = self.out_size = vocab_size
        self.answers, self.length = range(half, vocab_size - 1), length
        self.key_length, self.value_length = key_length, value_length

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        draws, span = jax.random.split(key, 4), self.key_length + self.value_length
        pairs = self.length // span

        def motifs(key: PRNGKeyArray, size: int, among: range) -> Int[Array, "pairs size"]:
            return jax.vmap(lambda k: distinct(k, size, among))(jax.random.split(key, pairs))

        keys = motifs(draws[0], self.key_length, range(self.answers.start))
        keys = keys.at[-1].set(keys[jax.random.randint(draws[1], (), 0, pairs - 1)])
        first = jnp.argmax((keys[:, None] == keys[None]).all(-1), axis=1)
        values = motifs(draws[2], self.value_length, self.answers)[first]
        sizes = jax.random.randint(draws[3], (pairs, 1), 1, self.value_length + 1)[first]
        offset = jnp.arange(span)[None] - self.key_length
        present = (offset < sizes).ravel()
        recalled = ((offset >= 0) & (first < jnp.arange(pairs))[:, None]).ravel()
        # Close the gaps that short values leave, so that the last pair ends the sequence.
        places = jnp.where(present, self.length - present.sum() + present.cumsum() - 1, self.length)
        tokens = jnp.full(self.length, self.in_size - 1, keys.dtype)
        tokens = tokens.at[places].set(jnp.concatenate([keys, values], 1).ravel(), mode="drop")
        scored = jnp.zeros(self.length, bool).at[places].set(recalled, mode="drop")
        return self._example(tokens, jnp.roll(tokens, -1), jnp.roll(scored, -1))
