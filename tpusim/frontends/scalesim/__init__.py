"""Topologies and configs in the formats of SCALE-Sim."""
