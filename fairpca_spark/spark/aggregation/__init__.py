"""Tree aggregation of the tasks' moments."""
