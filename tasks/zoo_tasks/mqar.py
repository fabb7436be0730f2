"""Multi-query associative recall."""

from typing import Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

import zoo
from zoo.errors import require_choice, require_positive
from zoo_tasks._tokens import TokenTask, distinct, require

Filler = Literal["zero", "random"]


class MultiQueryRecall(TokenTask):
    """Read key-value pairs, then give each key's value when it returns (Arora et al. 2023).

    The first `2 × pairs` tokens alternate key and value. Each key returns once, at position
    `2 × pairs + 2g`, where its value is the target and is not fed back. The published setting is
    `vocab_size=8192`, `length=64` and `pairs` of 4 and up; the default is smaller, so that it
    trains in minutes.

    Args:
        vocab_size: Keys come from the lower half, without 0, and values from the upper half.
        length: The number of positions.
        pairs: The number of key-value pairs.
        power: Gaps g are drawn without replacement with probability ∝ `(g + 1)^(power - 1)`.
        filler: What stands between the queries: token 0, or uniformly random tokens.
        updates: How many of the keys come again after the pairs, with a new value that replaces
            the old. The queries then start that many pairs later.
        min_pairs: If given, each sequence draws its number of pairs from here to `pairs`.
    """

    length: int = eqx.field(static=True)
    pairs: int = eqx.field(static=True)
    power: float = eqx.field(static=True)
    filler: Filler = eqx.field(static=True)
    updates: int = eqx.field(static=True)
    min_pairs: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        vocab_size: int = 128,
        length: int = 32,
        pairs: int = 6,
        power: float = 0.01,
        filler: Filler = "zero",
        updates: int = 0,
        min_pairs: int | None = None,
    ) -> None:
        require_positive(vocab_size=vocab_size, length=length, pairs=pairs, power=power)
        require_choice("filler", filler, get_args(Filler))
        require(length % 2 == 0, "length must be even", length=length)
        require(4 * pairs <= length, "4 × pairs must be at most length", pairs=pairs, length=length)
        rule = "pairs must be less than half of vocab_size, since keys are distinct"
        require(pairs < vocab_size // 2, rule, pairs=pairs, vocab_size=vocab_size)
        sizes = {"pairs": pairs, "updates": updates}
        require(0 <= updates <= pairs, "updates must be from 0 to pairs", **sizes)
        rule = "4 × pairs + 2 × updates must be at most length"
        require(4 * pairs + 2 * updates <= length, rule, **sizes, length=length)
        rule = "pairs + updates must be at most half of vocab_size, since values are distinct"
        require(pairs + updates <= vocab_size // 2, rule, **sizes, vocab_size=vocab_size)
        fewest = pairs if min_pairs is None else min_pairs
        rule = "min_pairs must be from 1 to pairs"
        require(1 <= fewest <= pairs, rule, min_pairs=fewest, pairs=pairs)
        rule = "updates need a fixed number of pairs"
        require(fewest == pairs or not updates, rule, **sizes, min_pairs=fewest)
        self.updates, self.min_pairs = updates, fewest
        self.in_size = self.out_size = vocab_size
        self.answers = range(vocab_size // 2, vocab_size)
        self.length, self.pairs, self.power, self.filler = length, pairs, power, filler

    @property
    def max_scored(self) -> int:
        return self.pairs

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        draws, context = jax.random.split(key, 4), 2 * (self.pairs + self.updates)
        keys = distinct(draws[0], self.pairs, range(1, self.answers.start))
        written = distinct(draws[1], self.pairs + self.updates, self.answers)
        again = distinct(jax.random.fold_in(key, 4), self.updates, range(self.pairs))
        pairs = jnp.stack([jnp.concatenate([keys, keys[again]]), written], 1)
        values = written[: self.pairs].at[again].set(written[self.pairs :])
        # The largest of Gumbel-perturbed log-weights are a weighted draw without replacement.
        log_weights = (self.power - 1) * jnp.log(jnp.arange(1.0, (self.length - context) // 2 + 1))
        gaps = jax.lax.top_k(
            log_weights + jax.random.gumbel(draws[2], log_weights.shape), self.pairs
        )
        places, shown = context + 2 * gaps[1], jnp.arange(context)
        if self.min_pairs < self.pairs:
            count = jax.random.randint(
                jax.random.fold_in(key, 5), (), self.min_pairs, self.pairs + 1
            )
            # Unused pairs get an index past the end, so their writes are dropped.
            places = jnp.where(jnp.arange(self.pairs) < count, 2 * (count + gaps[1]), self.length)
            shown = jnp.where(shown < 2 * count, shown, self.length)
        tokens = blank = jnp.zeros(self.length, keys.dtype)
        if self.filler == "random":
            tokens = jax.random.randint(draws[3], (self.length,), 0, self.in_size, keys.dtype)
        tokens = tokens.at[shown].set(pairs.ravel(), mode="drop").at[places].set(keys, mode="drop")
        targets = blank.at[places].set(values, mode="drop")
        return self._example(tokens, targets, targets > 0)

    def training_defaults(self) -> dict[str, dict[str, float]]:
        # Recurrent layers plateau at attention's learning rate, and attention at theirs.
        usual = super().training_defaults()["general"]
        return {"general": usual | {"lr": 1.5e-2}, "caching": {"lr": usual["lr"]}}
