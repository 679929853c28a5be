"""The kernel library, written with the public API alone. Each kernel sits beside its reference."""

from ._bare_name import give_way

if not give_way(__name__):
    from .all_gather import all_gather
    from .cmem_pipeline import cmem_pipeline
    from .collective_matmul import collective_matmul
    from .conv2d import conv2d
    from .flash_attention import flash_attention
    from .grouped_matmul import grouped_matmul
    from .layer_norm import layer_norm
    from .matmul import matmul
    from .paged_attention import paged_attention
    from .rms_norm import rms_norm
    from .scaled_matmul import scaled_matmul
    from .softmax import softmax

__all__ = [
    "all_gather",
    "cmem_pipeline",
    "collective_matmul",
    "conv2d",
    "flash_attention",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "paged_attention",
    "rms_norm",
    "scaled_matmul",
    "softmax",
]
