"""Recipes, settings and optimisers."""

from ..config import Recipe as Recipe
from ..config import Settings as Settings
from ..config import Stage as Stage
from .optimizers import Optimizer as Optimizer
