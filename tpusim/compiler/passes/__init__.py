"""Rewrites of a whole graph. Each takes a region and gives one that means the same."""
