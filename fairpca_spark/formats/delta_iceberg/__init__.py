"""Delta and Iceberg tables, through their Spark connectors."""
