"""In-context recall among irrelevant tokens."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

import zoo
from zoo.errors import require_positive
from zoo_tasks._tokens import TokenTask, require


class NoisyRecall(TokenTask):
    """Recall values in a stream of pairs mixed with noise, after MAD (Poli et al. 2024).

    Each sequence has its own map from keys to values. Every two positions hold a key and its
    value, or two noise tokens. A key that has come before is scored, with its value as the target.
    The last pair always repeats an earlier one.

    Args:
        vocab_size: Keys, then as many values, then the noise tokens.
        length: The number of positions.
        noise_tokens: How much of the vocabulary is noise.
        noise: The probability that two positions hold noise.
    """

    length: int = eqx.field(static=True)
    noise: float = eqx.field(static=True)

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        vocab_size: int = 32,
        length: int = 32,
        noise_tokens: int = 16,
        noise: float = 0.2,
    ) -> None:
        require_positive(noise_tokens=noise_tokens)
        require(
            length >= 4 and length % 2 == 0, "length must be even and at least 4", length=length
        )
        require(0 <= noise < 1, "noise must be at least 0 and below 1", noise=noise)
        content = vocab_size - noise_tokens
        rule = "vocab_size must exceed noise_tokens by at least 4"
        require(content >= 4, rule, vocab_size=vocab_size, noise_tokens=noise_tokens)
        self.in_size = self.out_size = vocab_size
        self.answers, self.length, self.noise = range(content // 2, content), length, noise

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        draws, slots = jax.random.split(key, 5), self.length // 2
        first_value, first_noise = self.answers.start, self.answers.stop
        value_of = jax.random.randint(draws[0], (first_value,), first_value, first_noise)
        keys = jax.random.randint(draws[1], (slots,), 0, first_value)
        repeated = jax.random.randint(draws[2], (), 0, slots - 1)
        keys = keys.at[-1].set(keys[repeated])
        is_pair = jax.random.bernoulli(draws[3], 1 - self.noise, (slots,))
        is_pair = is_pair.at[repeated].set(True).at[-1].set(True)
        noise = jax.random.randint(draws[4], (slots, 2), first_noise, self.in_size)
        tokens = jnp.where(is_pair[:, None], jnp.stack([keys, value_of[keys]], 1), noise)
        seen_before = jnp.tril(tokens[:, :1] == tokens[None, :, 0], -1).any(1)
        scored = jnp.stack([is_pair & seen_before, jnp.zeros(slots, bool)], 1)
        return self._example(tokens.ravel(), jnp.roll(tokens.ravel(), -1), scored.ravel())
