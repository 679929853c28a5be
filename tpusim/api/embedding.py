"""`embed`, under the name that the manual gives it."""

from tpusim.runtime.embedding import Embedding, embed

__all__ = ["Embedding", "embed"]
