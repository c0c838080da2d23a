"""The kernel: Arrow batches to moments or scores. Nothing here imports pyspark."""
