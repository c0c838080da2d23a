"""Plain Parquet files, read and extended without Spark."""
