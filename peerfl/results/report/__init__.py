"""Self-contained HTML pages, for one run or for many. No torch is imported."""
