"""The bytes of a Parquet file: footers, column chunks and appends. Nothing here imports pyspark."""
