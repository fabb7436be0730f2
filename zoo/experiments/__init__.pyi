"""Sweeps on this machine or on Slurm, and the experiments of our paper and of others."""

from .grid import Sweep as Sweep
from .reproducing import reproduce as reproduce
from .slurm import Slurm as Slurm
from .sweep_file import read_sweep as read_sweep
from .sweeping import SweptRun as SweptRun
from .sweeping import run_sweep as run_sweep
