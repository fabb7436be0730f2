"""Sweeps on this machine or on Slurm, and the experiments of our paper and of others."""

import lazy_loader

# The names in __init__.pyi load on first use, so that a worker is set up before JAX starts.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
