"""TaskFileSystem: one picklable class for each backend that tasks access without the JVM."""
