"""A factory that takes a key: of a `SequenceModel`, or of an Equinox module on whole sequences."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, final

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.errors import ZooError
from zoo.forms.whole import AbstractWrapper, mode_arguments, sequence_in
from zoo.model import SequenceModel

_FORMS = (
    "A layer that takes a key is a zoo.SequenceModel with init_state and either scan or step, or a "
    "plain equinox.Module with __call__(xs). A PyTorch module takes no key, and a Flax one rngs."
)


@final
class EquinoxLayer(AbstractWrapper):
    """An Equinox module whose `__call__` takes a whole sequence."""

    module: Any

    def run(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        training = self.key is not None
        module: Any = self.module if training else self.unwrap()
        key = self.key if training else jax.random.key(0)
        arguments = mode_arguments(module.__call__, training, key=key)
        return sequence_in(module(xs, **arguments), xs.shape)

    def unwrap(self) -> Any:
        return eqx.nn.inference_mode(self.module)


def build(
    factory: Callable[..., Any], width: int, key: PRNGKeyArray, options: Mapping[str, Any]
) -> SequenceModel:
    if inspect.isabstract(factory):
        lacks = " or ".join(sorted(vars(factory)["__abstractmethods__"]))
        raise ZooError(f"it does not define {lacks}. {_FORMS}")
    built = factory(width, key=key, **options)
    if isinstance(built, SequenceModel):
        return built
    if isinstance(built, eqx.Module) and callable(built):
        return EquinoxLayer(width, built)
    raise ZooError(f"it gives a {type(built).__name__}, which is no layer. {_FORMS}")
