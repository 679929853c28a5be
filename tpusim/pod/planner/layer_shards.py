"""One chip's share of each layer of a transformer, forward and backward, for one microbatch.

Tensor parallelism shards the heads, the MLP's width and the vocabulary. It includes sequence
parallelism, so each such part starts with an all-gather and ends with a reduce-scatter.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from tpusim import kernels, nn
from tpusim.ir.types import Shape
from tpusim.memory.layout import LANES, ceil_div
from tpusim.numerics.formats import BF16, F32, INT32
from tpusim.pod.planner import attention_backward, vector_programs
from tpusim.pod.planner.transformer import Model
from tpusim.pod.planner.work import Communication, Work, bf16, size_bytes, work

# The mesh axes over which each kind of weight is fully sharded.
DENSE, EXPERT = ("fsdp", "expert"), ("fsdp",)

_DUALS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


@dataclass(eq=False)
class Layer:
    name: str
    forward: list[Work | Communication] = field(default_factory=list)
    backward: list[Work | Communication] = field(default_factory=list)
    weights: Counter[tuple[str, ...]] = field(default_factory=Counter)
    saved_bytes: int = 0  # kept from the forward pass for the backward one
    flops: int = 0  # of the forward pass's matmuls

    def add(self, forward: Work, *backward: Work, saved: tuple[Shape, ...] = ()) -> None:
        self.forward.append(forward)
        self.backward[:0] = backward
        self.saved_bytes += size_bytes(*saved)

    def communicate(self, op: str, array: Shape, axis: str) -> None:
        self.forward.append(Communication(op, size_bytes(array), (axis,)))
        self.backward.insert(0, Communication(_DUALS.get(op, op), size_bytes(array), (axis,)))

    def linear(
        self, name: str, x: Shape, width: int, *, bias: bool = False, used: int | None = None
    ) -> Shape:
        """A batch of matrices is one for each expert. Only `used` rows count, if it is padded."""
        *experts, rows, depth = x.shape
        w, y = bf16(*experts, depth, width), bf16(*experts, rows, width)
        dw = work(f"{name} dw", kernels.matmul, x, y, transpose_a=True, out_dtype=BF16.dtype)
        self.add(
            work(name, kernels.matmul, x, w, *[bf16(width)] * bias, out_dtype=BF16.dtype),
            work(f"{name} dx", kernels.matmul, y, w, transpose_b=True, out_dtype=BF16.dtype),
            dw._replace(off_critical_path=True),
            saved=(x,),
        )
        self.weights[EXPERT if experts else DENSE] += w.size + bias * width
        self.flops += 2 * (used or x.size // depth) * depth * width
        return y


class Layers(NamedTuple):
    embedding: Layer
    block: Layer
    head: Layer
    stream: Shape  # what passes from one to the next


@lru_cache(maxsize=256)
def layers_of(
    model: Model, sequence: int, microbatch: int, tensor: int, expert: int, pipelined: bool
) -> Layers:
    share = _ShardBuilder(model, sequence, microbatch, tensor, expert)
    return Layers(share.embedding(), share.block(), share.head(pipelined), share.own)


class _ShardBuilder:
    def __init__(self, model: Model, sequence: int, batch: int, tensor: int, expert: int) -> None:
        self.model, self.sequence, self.batch = model, sequence, batch
        self.tensor, self.expert, self.tokens = tensor, expert, batch * sequence
        self.all = bf16(self.tokens, model.hidden)
        self.own = bf16(ceil_div(self.tokens, tensor), model.hidden)
        self.table = bf16(ceil_div(model.vocabulary, tensor), model.hidden)

    def embedding(self) -> Layer:
        layer, ids, model = Layer("embedding"), Shape(self.tokens, INT32), self.model
        layer.add(
            work("embedding", nn.embedding, self.table, ids),
            work("embedding dw", vector_programs.table_gradient, self.table, ids, self.all),
        )
        layer.weights[DENSE] = self.table.size + model.classic * model.positions * model.hidden
        layer.communicate("reduce_scatter", self.all, "tensor")
        return layer

    def block(self) -> Layer:
        layer = Layer("layer")
        self._norm(layer)
        self._attention(layer)
        self._norm(layer)
        if self.model.experts > 1:
            self._experts(layer)
        else:
            self._mlp(layer, self.all)
        return layer

    def head(self, pipelined: bool) -> Layer:
        layer, vocab = Layer("head"), self.table.shape[0]
        self._norm(layer)
        layer.communicate("all_gather", self.all, "tensor")
        logits = layer.linear("logits", self.all, vocab)
        if self.model.tied and not pipelined:
            layer.weights[DENSE] -= self.table.size
        # Each token's largest logit, their sum, and the label's.
        layer.forward.append(Communication("all_reduce", 3 * 4 * self.tokens, ("tensor",)))
        labels = Shape((self.tokens, 1), INT32), Shape((1, vocab), INT32)
        layer.add(work("loss", vector_programs.cross_entropy, logits, *labels), saved=(logits,))
        return layer

    def _norm(self, layer: Layer) -> None:
        x, scale, centred = self.own, bf16(self.model.hidden), self.model.classic
        layer.add(
            work("norm", vector_programs.add_and_norm, x, x, scale, centred=centred),
            work("norm dx", vector_programs.norm_gradients, x, x, x, scale, centred=centred),
            saved=(x,),
        )
        layer.weights[DENSE] += scale.size * (1 + centred)

    def _attention(self, layer: Layer) -> None:
        model, dim, seq = self.model, self.model.head_dim, ceil_div(self.sequence, LANES) * LANES
        heads, kv_heads = model.heads // self.tensor, ceil_div(model.kv_heads, self.tensor)
        layer.communicate("all_gather", self.all, "tensor")
        layer.linear("qkv", self.all, (heads + 2 * kv_heads) * dim, bias="qkv" in model.biased)
        layer.weights[DENSE] += model.qk_norm_scales
        if not model.classic:
            turned, angles = bf16(self.batch, heads + kv_heads, seq, dim), Shape((seq, dim), F32)
            rotation = work("rotate", vector_programs.rotate, turned, angles, angles)
            layer.add(rotation, rotation._replace(name="rotate dx"))

        q, k = (bf16(self.batch, count, seq, dim) for count in (heads, kv_heads))
        column, row = (Shape((self.batch, heads, *last), F32) for last in ((seq, 1), (1, seq)))
        layer.add(
            work("attention", kernels.flash_attention, q, k, k, causal=True),
            work("attention dots", vector_programs.row_dots, q, q),
            work("attention dq", attention_backward.query_gradients, q, k, k, q, column, column),
            work("attention dk, dv", attention_backward.key_gradients, q, k, k, q, row, row),
            saved=(q, k, k, row),
        )
        layer.flops += 2 * heads * dim * self.tokens * (self.sequence + 1)
        mixed = bf16(self.tokens, heads * dim)
        layer.linear("out", mixed, model.hidden, bias="out" in model.biased)
        layer.communicate("reduce_scatter", self.all, "tensor")

    def _mlp(self, layer: Layer, x: Shape, used: int | None = None) -> None:
        classic, width = self.model.classic, ceil_div(self.model.mlp, self.tensor)
        inner, bias = bf16(*x.shape[:-1], width), "mlp" in self.model.biased
        layer.communicate("all_gather", x, "tensor")
        up = layer.linear("up", x, width * (2 - classic), bias=bias, used=used)
        if classic:
            backward = work("gelu dx", vector_programs.gelu_gradient, inner, inner)
            layer.add(work("gelu", nn.gelu, inner), backward, saved=(up,))
        else:
            backward = work("gate dx", vector_programs.gate_gradients, inner, inner, inner)
            layer.add(work("gate", vector_programs.gate, inner, inner), backward, saved=(up,))
        layer.linear("down", inner, self.model.hidden, bias=bias, used=used)
        layer.communicate("reduce_scatter", x, "tensor")

    def _experts(self, layer: Layer) -> None:
        """The router is taken to give every expert as many tokens."""
        model, (tokens, hidden) = self.model, self.own.shape
        routed, active = self.tokens * model.active_experts, model.active_experts
        rows, places = bf16(tokens * active, hidden), Shape(tokens * active, INT32)
        picked, weights = bf16(active, tokens, hidden), Shape((active, tokens, 1), F32)
        sent = bf16(self.expert, *rows.shape)
        shuffle = work("shuffle", nn.embedding, rows, places)

        choice = work("choose", nn.softmax, layer.linear("router", self.own, model.experts))
        layer.add(choice, choice._replace(name="choose dx"))
        layer.add(
            work("dispatch", nn.embedding, self.own, places),
            shuffle,
            work("dispatch dx", vector_programs.mix, picked, weights),
        )
        layer.communicate("all_to_all", sent, "expert")
        each = ceil_div(routed * self.expert, model.experts)
        self._mlp(layer, bf16(model.experts // self.expert, each, hidden), routed)
        layer.communicate("all_to_all", sent, "expert")
        layer.add(shuffle, shuffle)
        layer.add(
            work("mix", vector_programs.mix, picked, weights),
            work("mix dx", vector_programs.mix_gradients, picked, weights, self.own),
            saved=(picked,),
        )
