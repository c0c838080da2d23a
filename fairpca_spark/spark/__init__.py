"""Schemas, SQL, tasks, the aggregation and the scoring UDF, for any DataFrame."""
