"""Tables that are a directory of files."""
