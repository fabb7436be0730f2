"""Train, resume, evaluate, load and analyse: the library's parts wired together."""

from zoo.api.evaluation import evaluate
from zoo.api.planning import plan
from zoo.api.stored import load
from zoo.api.training import resume, train
from zoo.training.results import Result, SeedResult, Status

__all__ = [
    "Result",
    "SeedResult",
    "Status",
    "evaluate",
    "load",
    "plan",
    "resume",
    "train",
]
