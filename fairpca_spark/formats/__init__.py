"""One package for each table format, with its source, sink and in-place writer."""
