"""Races against peers, and checks of how cost grows. Run `python -m benchmarks`."""
