"""CSV and TSV input, with detection of the separator, header and quoting."""
