"""JSON lines, and files with one array of records."""
