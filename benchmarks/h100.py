"""`python -m benchmarks.h100 [LAYER...]`: compile training steps for an H100, without one.

XLA's own GPU compiler runs, down to machine code. Nothing executes, so this says nothing of speed.
"""

import argparse
import os
import re
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from itertools import product
from typing import Any

import jax
from jax.experimental.topologies import get_topology_desc
from jax.extend.core import Jaxpr, jaxprs_in_params

from zoo.errors import summarise
from zoo.ranking.leaderboard import baseline_layers
from zoo.training import step
from zoo.training.compiling import Skeleton, arrays_of
from zoo.training.planning import plan

# From NVIDIA's specification of the H100 SXM5.
H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 12 }
"""

DTYPES = ("float32", "bfloat16")

# No other loop of a step has nearly as many turns.
LENGTH = 200

BY_POSITION = ("dense", "elman", "gru", "lstm", "slstm", "m2rnn")
"""They have no chunked form: the first has a full transition, and the others are not linear."""


def compiled(layer: str, options: dict[str, Any], dtype: str) -> tuple[Jaxpr, str]:
    """The trainer's steps, with data and the default optimiser: as traced, and as optimised."""
    (device,) = get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    options = {"pattern": layer, "layers": layer.count("+") + 1, **options}
    job = plan("stack", "mqar", model_options=options, task_options={"length": LENGTH}, dtype=dtype)
    stage = job.config.recipe.stages[0]
    state = step.state_outline(job.model_outline, optimizer := job.optimizer(stage))
    span, key = step.Span.of(0, 1, 2), jax.eval_shape(jax.random.key, 0)
    arguments = (state, job.task_outline, key, span, step.hyperparameters(stage), optimizer, 16)
    skeleton, there = Skeleton.of(arguments), jax.sharding.SingleDeviceSharding(device)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there) for x in arrays_of(arguments)]
    steps = jax.jit(lambda arrays: arrays_of(step.run_steps(*skeleton.fill(arrays))))
    with job.jax_context(device):
        traced = steps.trace(shapes)
        if "callback" in str(traced.jaxpr):  # Without a card, this cannot even be lowered.
            raise TypeError("it has a host callback")
        lowered = traced.lower()
    try:
        program = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        # With a card, XLA's autotuner tries many tilings of each product, and cuBLAS. Without one
        # it tries a single tiling, which may not fit (openxla/xla, pull request 36792).
        print(f"{layer} in {dtype} is tried with cuBLAS, after: {summarise(error)[:70]}")
        program = lowered.compile({"xla_gpu_enable_triton_gemm": False})
    return traced.jaxpr.jaxpr, program.as_text() or ""


def most_turns(program: Jaxpr) -> int:
    """How often the innermost of its scans runs, at most."""
    return max(
        (
            equation.params.get("length", 1) * most_turns(inner)
            for equation in program.eqns
            for inner in jaxprs_in_params(equation.params)
        ),
        default=1,
    )


def faults(program: Jaxpr, text: str, dtype: str, may_loop: bool) -> Iterator[str]:
    for target in sorted(set(re.findall(r'custom_call_target="([^"]*)"', text))):
        if re.search("callback|lapack|zoo_kernels", target):
            yield f"calls the host ({target})"
    turns = most_turns(program)
    if turns > LENGTH // 2 and not may_loop:
        yield f"has a loop of {turns} turns over {LENGTH} positions"
    if may_loop and turns <= LENGTH // 2:
        yield "loops over positions, and this check misses that"
    if ("bf16[" in text) != (dtype == "bfloat16"):
        yield f"does not compute in {dtype}"


def main() -> None:
    known = baseline_layers()
    parser = argparse.ArgumentParser("python -m benchmarks.h100", description=__doc__)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help="by default, every built-in one")
    parser.add_argument("--dtype", choices=DTYPES, help="by default, both")
    given, failed = parser.parse_args(), False
    cuda = metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={cuda}"
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    labels = given.layers or [x for x in known if "+" not in x and "=true" not in x]
    for label, dtype in product(labels, [given.dtype] if given.dtype else DTYPES):
        began = time.perf_counter()
        try:
            program = compiled(*known.get(label, (label, {})), dtype)
            found = list(faults(*program, dtype, label in BY_POSITION))
        except Exception as error:
            found = [f"does not compile: {summarise(error)}"]
        failed |= bool(found)
        outcome = "; ".join(found) or f"compiles, in {time.perf_counter() - began:.0f} s"
        print(f"{label} in {dtype} {outcome}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
