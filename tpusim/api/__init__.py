"""Import paths that a release documented. The code is elsewhere."""
