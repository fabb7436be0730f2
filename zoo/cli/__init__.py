"""The `zoo` command. Commands parse, call the library and print; only their bodies import JAX."""

import signal

from zoo import interrupts


def main() -> None:
    """Run the command line as this process's whole job."""
    # Ahead of every import that takes time.
    interrupts.watch(signal.SIGINT, signal.SIGTERM, message="Interrupted.")
    from zoo.cli.commands import app
    from zoo.cli.process import run_guarded

    run_guarded(lambda: app(prog_name="zoo"))
