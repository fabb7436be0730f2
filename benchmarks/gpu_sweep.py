"""`python -m benchmarks.gpu_sweep`: a small sweep, whose parent must leave the GPUs alone."""

import sys
import tempfile

import jax

from zoo.experiments import Sweep, run_sweep


def main() -> None:
    sweep = Sweep("elman", "icl-regression", seeds=2, steps=20, optimizer="adamw", eval_size=256)
    with tempfile.TemporaryDirectory() as folder:
        runs = run_sweep(sweep, folder)
    done = sum(run.status == "done" for run in runs)
    held = sum((x.memory_stats() or {}).get("peak_bytes_in_use", 0) for x in jax.local_devices())
    print(f"{done} of {len(runs)} runs finished, and its parent held {held:,} bytes of GPU memory.")
    sys.exit(0 if done == len(runs) and not held else 1)


if __name__ == "__main__":
    main()
