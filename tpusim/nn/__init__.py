"""The usual layers, composed from ops. Each works on plain arrays too."""

from tpusim.nn.activations import erf, gelu, log_softmax, relu, rsqrt, sigmoid, silu, softmax
from tpusim.nn.control_flow import cond, fori_loop, while_loop
from tpusim.nn.convolutions import avg_pool, conv, max_pool
from tpusim.nn.layers import attention, batch_norm, layer_norm, linear, rms_norm
from tpusim.nn.slices import dynamic_slice, dynamic_update_slice, embedding, scatter_add

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "cond",
    "conv",
    "dynamic_slice",
    "dynamic_update_slice",
    "embedding",
    "erf",
    "fori_loop",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool",
    "relu",
    "rms_norm",
    "rsqrt",
    "scatter_add",
    "sigmoid",
    "silu",
    "softmax",
    "while_loop",
]
