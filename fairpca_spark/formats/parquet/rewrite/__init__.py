"""Replace the Parquet files of a table while other jobs read it and append to it."""
