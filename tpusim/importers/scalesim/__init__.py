"""Topologies and configs in the formats of SCALE-Sim."""

import os


def is_topology(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt"))


def is_config(chip: object) -> bool:
    return isinstance(chip, str | os.PathLike) and os.fsdecode(chip).lower().endswith(".cfg")
