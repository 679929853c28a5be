"""Arrays, tables and ids in files."""
