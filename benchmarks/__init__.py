"""Speed comparisons with other libraries, and scaling measurements. Run `python -m benchmarks`."""
