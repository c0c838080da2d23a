"""The mathematics and the stored formats. Nothing here imports pyspark."""
