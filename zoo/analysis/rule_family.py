"""One family of linear learners that holds every named learning rule, and fitting it to weights.

A member predicts `ŷ = Σ_s w_s y_s` for a query `x`. It gives example `s` of `n` the weight

    w_s = η c_s γ^(n-s) x_sᵀ Π_{t>s} (I - ε |η| c_t x_t x_tᵀ) P x,    c_s = ‖x_s‖^(-2ν).

With `G = Σ_s c_s γ^(n-s) x_s x_sᵀ`, the preconditioner `P` is `(I + p |η| G)⁻¹`, or for `k` steps
of gradient descent `Σ_{j<k} (I - p |η| G)^j`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import scipy.optimize
from jaxtyping import Float

Weights: TypeAlias = Float[np.ndarray, "batch pairs"]


@dataclass(frozen=True)
class Learner:
    """A member of the family. The defaults give one step of gradient descent.

    Attributes:
        step: The step size η.
        decay: γ, the share of what it has learned that it keeps at each example.
        error: ε, the strength of the error term, which is 1 in the delta rule.
        preconditioning: p, which is 1 in ridge regression and in several steps of descent.
        normalised: ν, which is 1 if each example's step is divided by `‖x‖²`.
        steps: k, or `None` for the inverse.
    """

    step: float
    decay: float = 1.0
    error: float = 0.0
    preconditioning: float = 0.0
    normalised: float = 0.0
    steps: int | None = None

    def weights(
        self, xs: Float[np.ndarray, "batch pairs size"], query: Float[np.ndarray, "batch size"]
    ) -> Weights:
        """The weight of each example in each sequence."""
        shares = (np.einsum("bsi,bsi->bs", xs, xs) + 1e-30) ** -self.normalised
        decayed = shares * self.decay ** np.arange(xs.shape[1])[::-1]
        if self.preconditioning:
            gram = (xs * decayed[..., None]).transpose(0, 2, 1) @ xs
            query = self._precondition(self.preconditioning * abs(self.step) * gram, query)
        if not self.error:
            return self.step * decayed * np.einsum("bsi,bi->bs", xs, query)
        overlaps, erased = np.empty_like(shares), self.error * abs(self.step) * shares
        for s in reversed(range(xs.shape[1])):
            overlaps[:, s] = np.einsum("bi,bi->b", xs[:, s], query)
            query = query - (erased[:, s] * overlaps[:, s])[:, None] * xs[:, s]
        return self.step * decayed * overlaps

    def _precondition(
        self, gram: Float[np.ndarray, "batch size size"], query: Float[np.ndarray, "batch size"]
    ) -> Float[np.ndarray, "batch size"]:
        if self.steps is None:
            # The second term keeps the identity from being lost to rounding beside a huge `G`.
            ridge = 1 + 1e-13 * np.trace(gram, axis1=1, axis2=2)[:, None, None]
            return np.linalg.solve(gram + ridge * np.eye(gram.shape[1]), query[..., None])[..., 0]
        total = query
        for _ in range(self.steps - 1):
            total = query + total - np.einsum("bij,bj->bi", gram, total)
        return total


def fit(
    starts: Iterable[Learner],
    free: Mapping[str, tuple[float, float]],
    xs: Float[np.ndarray, "batch pairs size"],
    query: Float[np.ndarray, "batch size"],
    wanted: Weights,
) -> Learner:
    """The learner whose weights are nearest to `wanted`, by least squares from the best start.

    `free` has the bounds of each parameter that may move. Those of `step` are on its ratio to the
    start's, since steps differ by orders of magnitude.
    """
    size = np.linalg.norm(wanted) or 1.0

    def residuals(learner: Learner) -> Float[np.ndarray, " weights"]:
        # Too large a step overflows.
        differences = (learner.weights(xs, query) - wanted).ravel() / size
        return np.nan_to_num(differences, nan=1e6).clip(-1e6, 1e6)

    start = min(starts, key=lambda learner: np.square(residuals(learner)).sum())
    if not free:
        return start

    def moved(point: Float[np.ndarray, " free"]) -> Learner:
        values = dict(zip(free, point.tolist(), strict=True))
        return replace(start, **values | {"step": values["step"] * start.step})

    first = [1.0 if name == "step" else getattr(start, name) for name in free]
    bounds = np.transpose(list(free.values()))
    found = scipy.optimize.least_squares(
        lambda point: residuals(moved(point)),
        first,
        bounds=bounds,
        method="dogbox",  # It can start on a bound, and stay there.
        ftol=1e-4,
        max_nfev=30,
    )
    return moved(found.x)
