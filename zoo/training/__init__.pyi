from .optimizers import Optimizer as Optimizer
from .recipes import Recipe as Recipe
from .recipes import Stage as Stage
