"""Chips as data: one TOML file each, with a source for every figure."""

from tpusim.chips.loader import ChipLike, chip, preset_names
from tpusim.chips.model import Chip

__all__ = ["Chip", "ChipLike", "chip", "preset_names"]
