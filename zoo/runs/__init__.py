"""The run directory: write, verify, load. docs/runs.md describes the format."""
