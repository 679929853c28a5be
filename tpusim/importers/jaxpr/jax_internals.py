"""Every private name of JAX that tpusim uses."""

from jax._src.core import JaxprEqnContext, jaxprs_in_params
from jax._src.pallas.core import BlockMapping, GridMapping, Mesh
from jax._src.source_info_util import is_user_filename
from jax._src.state import TransformedRef
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import (
    AbstractRef,
    AccumEffect,
    BitcastTransform,
    ReshapeTransform,
    Transform,
    TransposeTransform,
    WriteEffect,
)

__all__ = [
    "AbstractRef",
    "AccumEffect",
    "BitcastTransform",
    "BlockMapping",
    "GridMapping",
    "JaxprEqnContext",
    "Mesh",
    "NDIndexer",
    "ReshapeTransform",
    "Transform",
    "TransformedRef",
    "TransposeTransform",
    "WriteEffect",
    "is_user_filename",
    "jaxprs_in_params",
]
