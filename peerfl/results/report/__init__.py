"""Self-contained HTML pages, for one run or for many. No torch is imported."""

from peerfl.results.report.comparison import write_comparison
from peerfl.results.report.run import write_report

__all__ = ["write_comparison", "write_report"]
