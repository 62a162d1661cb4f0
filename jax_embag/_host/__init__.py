"""`HostTables`: training tables that stay in host memory or in files."""
