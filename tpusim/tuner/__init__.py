"""Searches a program's tile sizes, on each setting of a sweep: `tune`."""
