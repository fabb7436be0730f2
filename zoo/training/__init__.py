"""Recipes, settings and optimisers. To follow `zoo train` through the source, start at train.py."""

from typing import TYPE_CHECKING

import lazy_loader

from zoo.config import Recipe, Settings, Stage

if TYPE_CHECKING:
    from zoo.training.optimizers import Optimizer

__all__ = ["Optimizer", "Recipe", "Settings", "Stage"]

# The command sets its process up with modules of this package, before JAX may be imported.
__getattr__, *_ = lazy_loader.attach(__name__, submod_attrs={"optimizers": ["Optimizer"]})
