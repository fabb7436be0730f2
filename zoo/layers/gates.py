"""Maps that act on each position alone. All accept any leading axes."""

from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from zoo._typing import typed
from zoo.errors import require_choice, require_positive
from zoo.hooks import Foldable, fold
from zoo.ops import project

GateKind: TypeAlias = Literal["none", "bilinear", "glu", "mlp"]


def random_weight(key: PRNGKeyArray, *shape: int) -> Float[Array, "..."]:
    """Gaussian weights whose variance is one over the size of the last axis."""
    return jax.random.normal(key, shape) * shape[-1] ** -0.5


def with_constant(x: Float[Array, "*batch in"]) -> Float[Array, "*batch extended"]:
    """`[x; 1]`: the last column of a matrix applied to this is a bias."""
    return jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)


def add_bias(x: Float[Array, "*batch out"], bias: Float[Array, " out"]) -> Float[Array, "..."]:
    """`x + bias`, also where implicit rank promotion is turned off."""
    return x + jnp.broadcast_to(bias, x.shape)


class Linear(eqx.Module, Foldable):
    """`W x`, plus a bias that starts at zero if `use_bias`."""

    weight: Float[Array, "out in"]
    bias: Float[Array, " out"] | None

    def __init__(
        self, in_size: int, out_size: int, *, key: PRNGKeyArray, use_bias: bool = False
    ) -> None:
        require_positive(in_size=in_size, out_size=out_size)
        self.weight = random_weight(key, out_size, in_size)
        self.bias = jnp.zeros(out_size) if use_bias else None

    @typed
    def __call__(
        self, x: Float[ArrayLike, "*batch {self.weight.shape[1]}"]
    ) -> Float[Array, "*batch out"]:
        y = project(x, self.weight)
        return y if self.bias is None else add_bias(y, self.bias)

    def after(self, matrix: Float[Array, "in raw"]) -> "Linear":
        """The map `x ↦ self(matrix @ x)`."""
        return eqx.tree_at(lambda linear: linear.weight, self, self.weight @ matrix)


class _TwoBranches(eqx.Module, Foldable):
    gate: Float[Array, "out in"]
    value: Float[Array, "out in"]

    def __init__(self, in_size: int, out_size: int, *, key: PRNGKeyArray) -> None:
        require_positive(in_size=in_size, out_size=out_size)
        self.gate, self.value = random_weight(key, 2, out_size, in_size)

    def after(self, matrix: Float[Array, "in raw"]) -> "_TwoBranches":
        """The gate `x ↦ self(matrix @ x)`."""
        return jax.tree.map(lambda weight: weight @ matrix, self)


class BilinearGate(_TwoBranches):
    """The product of two linear maps, `(W_m x) ⊙ (W_x x)`."""

    if TYPE_CHECKING:  # Static checkers do not see an inherited `__init__`.
        __init__ = _TwoBranches.__init__

    after = _TwoBranches.after

    @typed
    def __call__(
        self, x: Float[ArrayLike, "*batch {self.gate.shape[1]}"]
    ) -> Float[Array, "*batch out"]:
        return project(x, self.gate) * project(x, self.value)


class GLU(_TwoBranches):
    """The gated linear unit `σ(W_m x) ⊙ (W_x x)`."""

    if TYPE_CHECKING:
        __init__ = _TwoBranches.__init__

    after = _TwoBranches.after

    @typed
    def __call__(
        self, x: Float[ArrayLike, "*batch {self.gate.shape[1]}"]
    ) -> Float[Array, "*batch out"]:
        return jax.nn.sigmoid(project(x, self.gate)) * project(x, self.value)


class MLPGate(eqx.Module, Foldable):
    """`W_2 gelu(W_1 x)`, as wide as brings its parameter count nearest to a GLU's."""

    first: Linear
    second: Linear

    def __init__(self, in_size: int, out_size: int, *, key: PRNGKeyArray) -> None:
        require_positive(in_size=in_size, out_size=out_size)
        first_key, second_key = jax.random.split(key)
        width = round(2 * in_size * out_size / (in_size + out_size))
        self.first = Linear(in_size, width, key=first_key)
        self.second = Linear(width, out_size, key=second_key)

    def __call__(self, x: Float[ArrayLike, "*batch in"]) -> Float[Array, "*batch out"]:
        return self.second(jax.nn.gelu(self.first(x)))

    def after(self, matrix: Float[Array, "in raw"]) -> "MLPGate | None":
        """The gate `x ↦ self(matrix @ x)`."""
        first = fold(self.first, matrix)
        return None if first is None else eqx.tree_at(lambda mlp: mlp.first, self, first)


class SideGate(eqx.Module):
    """`(W_side x) ⊙ h`: the state, gated by the current input."""

    weight: Float[Array, "hidden in"]

    def __init__(self, in_size: int, hidden_size: int, *, key: PRNGKeyArray) -> None:
        require_positive(in_size=in_size, hidden_size=hidden_size)
        self.weight = random_weight(key, hidden_size, in_size)

    @typed
    def __call__(
        self, h: Float[ArrayLike, "*batch hidden"], x: Float[ArrayLike, "*batch in"]
    ) -> Float[Array, "*batch hidden"]:
        return project(x, self.weight) * h


Gate: TypeAlias = Linear | BilinearGate | GLU | MLPGate


def make_gate(kind: GateKind, in_size: int, out_size: int, *, key: PRNGKeyArray) -> Gate | None:
    """The gate of that kind; `None` for `"none"`."""
    require_choice("gate", kind, get_args(GateKind))
    if kind == "none":
        return None
    return {"bilinear": BilinearGate, "glu": GLU, "mlp": MLPGate}[kind](in_size, out_size, key=key)
