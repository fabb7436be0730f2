"""`python -m benchmarks.gpu_check`: tests and benchmarks on a GPU within 8 minutes, as a page."""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

TESTS = ("tests/ops/test_ops.py", "tests/models/test_models.py")
BENCHMARKS = ("main", "scans", "step", "lstm", "mamba", "delta", "recall")
SWEEP_SECONDS, TEST_SECONDS, ALL_SECONDS = 90, 200, 465

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"

_PAGE = """# On a GPU

`make gpu-check` writes this page. [Performance](performance.md) explains the benchmarks.

A sweep under JAX's default settings: {sweep}

Tests of the ops and models: {tests}

{table}
{remark}"""


def _run(
    arguments: Sequence[str], seconds: float, *, shared: bool = True
) -> tuple[int | None, list[str]]:
    """Python's exit status, or `None` if the time ran out, and the lines that it printed."""
    variables = {name: value for name, value in os.environ.items() if name != _PREALLOCATE}
    if shared:  # Test workers, peers and whole commands share the card.
        variables[_PREALLOCATE] = "false"
    command = [sys.executable, *arguments]
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            printed = process.communicate(timeout=seconds)[0]
            return process.returncode, printed.splitlines()
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return None, process.communicate()[0].splitlines()
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise


def _outcome(status: int | None) -> str:
    return "did not end in the time allowed" if status is None else "failed"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument(
        "--out", type=Path, help="another page than docs/gpu.md; any device will do"
    )
    out, deadline = parser.parse_args().out, time.monotonic() + ALL_SECONDS
    if not out and _run(["-c", "import jax; print(jax.default_backend())"], 60)[1] != ["gpu"]:
        sys.exit('JAX finds no GPU. On a machine with one: make gpu-check EXTRA="[cuda]"')
    swept, lines = _run(["-m", "benchmarks.gpu_sweep"], SWEEP_SECONDS, shared=False)
    sweep = lines[-1] if lines else f"it {_outcome(swept)}."
    workers = ["--numprocesses", "auto", "--maxprocesses", "8"]
    tested, lines = _run(["-m", "pytest", "--quiet", *workers, *TESTS], TEST_SECONDS)
    print(*lines, sep="\n", flush=True)
    tests = lines[-1].strip("= ") if tested == 0 else f"they {_outcome(tested)}"
    timed, rows = _run(["-m", "benchmarks", *BENCHMARKS], deadline - time.monotonic())
    remark = "" if timed == 0 else f"\nThe benchmarks after these {_outcome(timed)}.\n"
    page = _PAGE.format(sweep=sweep, tests=f"{tests}.", table="\n".join(rows), remark=remark)
    (out or Path("docs/gpu.md")).write_text(page)
    print(page)
    sys.exit(0 if swept == tested == timed == 0 else 1)


if __name__ == "__main__":
    main()
