"""Tables of plain files in Spark's session catalog or a Hive metastore."""
