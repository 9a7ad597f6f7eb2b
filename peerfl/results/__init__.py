"""What a run leaves behind: records, checkpoints, the summary and the report."""
