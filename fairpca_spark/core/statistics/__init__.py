"""Per-group moments and row statistics: the result of a scan."""
