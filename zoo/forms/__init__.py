"""The one place where a layer in any form becomes a `SequenceModel`.

The registry imports this, so it loads neither JAX nor any other framework until it builds a layer.
"""

import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from zoo.errors import ZooError, summarise

_EXTRAS = {"torch": "PyTorch", "flax": "Flax"}

# PyTorch has no class of error for a missing GPU, so the words and the packages have to tell.
_GPU_ONLY = re.compile(r"(?<![a-z])(cuda|nvidia|triton|flash_attn|mamba_ssm|causal_conv1d)", re.I)

# An error is placed in the innermost of these methods that is not a library's.
_METHODS = ("__init__", "__call__", "forward", "init_state", "sample", "scan", "step")
_LIBRARIES = ("equinox", "flax", "jax", "jaxtyping", "pydantic", "torch", "zoo")

# The name or the annotation of an argument that holds all of a module's settings.
_CONFIG = re.compile(r"(?<!\*)\b\w*(config|cfg|args)\b", re.I)

ON_THE_CPU = (
    "It needs CUDA or Triton, and a PyTorch layer runs on the CPU here. Call a version in plain "
    "PyTorch, such as a copy of flash-linear-attention's naive.py, or port it to JAX with zoo.ops."
)


def framework_of(factory: Any, signature: inspect.Signature) -> Literal["jax", "flax", "torch"]:
    """A class tells by its base. A function tells by what it takes: `key`, `rngs`, or neither."""
    parameters = signature.parameters
    while isinstance(factory, functools.partial):
        factory = factory.func
    if isinstance(factory, type):
        if _is_a(factory, "torch.nn"):
            return "torch"
        return "flax" if _is_a(factory, "flax.nnx") else "jax"
    if "rngs" in parameters:
        return "flax"
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return "jax" if "key" in parameters or takes_any else "torch"


def misfit(factory: Any, signature: inspect.Signature) -> str | None:
    """For a usual kind of constructor that cannot build a layer, the reason and the way out."""
    if isinstance(factory, type) and _is_a(factory, "flax.linen"):
        return "is a Flax Linen module, and only NNX works. Port it to flax.nnx.Module."
    first = next(iter(signature.parameters.values()), None)
    if first and (isinstance(first.default, str) or _CONFIG.search(str(first))):
        return (
            f"takes '{first.name}' first, but the first argument gets the width. Write a subclass "
            "whose __init__(self, width) calls super().__init__ with what that needs."
        )
    return None


def build_layer(
    factory: Callable[..., Any],
    signature: inspect.Signature,
    width: int,
    key: Any,
    options: Mapping[str, Any],
) -> Any:
    """Call a layer's factory as its framework expects, and return a `SequenceModel`."""
    if _is_a(type(factory), "torch.nn") or _is_a(type(factory), "flax.nnx"):
        raise ZooError("it is a module already. Give its class, or a function that builds one.")
    framework = framework_of(factory, signature)
    if framework != "jax" and find_spec(framework) is None:
        raise ZooError(
            f"it takes no key, and so is not a JAX layer of (width, *, key). {_install(framework)}"
        )
    # A default is left to the factory, which may refuse to be given it, as `layer_idx: int = None`.
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    given = {k: v for k, v in options.items() if k not in defaults or v is not defaults[k]}
    # With only `**kwargs` to take a key, the signature does not tell.
    if framework == "jax" and "key" not in defaults and _gives_torch(factory, width, key, given):
        framework = "torch"
    return import_module(f"zoo.forms.from_{framework}").build(factory, width, key, given)


def _gives_torch(factory: Any, width: int, key: Any, options: Mapping[str, Any]) -> bool:
    try:
        return _is_a(type(factory(width, key=key, **options)), "torch.nn")
    except TypeError as error:
        return "torch" in sys.modules and "unexpected keyword argument 'key'" in str(error)


def place_of(error: BaseException) -> str:
    """Where in the user's code an error arose, as ` (FILE, line N)`, or else nothing."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name in _METHODS and package not in _LIBRARIES:
            place = f" ({frame.f_code.co_filename}, line {line})"
    return place


def explain(error: BaseException) -> str:
    """An error from a layer's code as one line, with the way out if it lacks an extra or a GPU."""
    cause = summarise(error)
    if isinstance(error, ZooError):
        return cause
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing in _EXTRAS:
        return f"{cause}. {_install(missing)}"
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    if "triton" in (missing, *packages) or ("torch" in sys.modules and _GPU_ONLY.search(cause)):
        return f"{cause.rstrip('.')}. {ON_THE_CPU}"
    return cause


def _is_a(cls: type, module: str) -> bool:
    """Whether the class derives from that module's `Module`, without importing the module."""
    return module in sys.modules and issubclass(cls, sys.modules[module].Module)


def _install(extra: str) -> str:
    return f'A layer in {_EXTRAS[extra]} needs an extra: pip install ".[{extra}]" in a clone.'
