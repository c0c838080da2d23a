"""StoragePath: files and directories as the driver accesses them."""
