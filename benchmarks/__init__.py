"""The measurements behind docs/results.md. Run them with `python -m benchmarks`."""
