"""Importing this teaches traced arrays all of NumPy's functions that they support."""

from tpusim.ir import arithmetic, contractions, indexing, products, reductions, shaping

__all__ = ["arithmetic", "contractions", "indexing", "products", "reductions", "shaping"]
