"""Random kernels from the whole language, as source text, and plain NumPy to run that text on.

In an *exact* kernel every value is a whole number from -8 to 8. Its formats hold those, and sums of
them do not depend on their order, so NumPy's result is the machine's. The others take wild data, in
every format.
"""

import itertools
import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

import tpusim
from tests.oracles import bitcast_rows
from tests.strategies import chips, random_array
from tpusim import lang as tl
from tpusim.numerics.formats import format_of

FLOATS = ("f32", "f32", "bf16", "e4m3", "e5m2")
NUMBERS = (*FLOATS, "f16", "int32", "int32", "int16", "int8")
INEXACT = ("e4m3b11", "e2m1", "uint32", "uint16", "uint8", "int4", "uint4")
DTYPES = {name: tpusim.Shape(1, name).dtype for name in (*NUMBERS, *INEXACT, "bool")}
ROWS, LANES = (1, 2, 3, 8, 9, 16, 20, 35), (1, 2, 5, 8, 100, 128, 128, 130, 256)
BUGS = ("unmasked edge", "unwritten scratch", "missing wait", "out of bounds")
CURVES = ("tanh({})", "exp({} / 4)", "log(abs({}) + 1)", "sqrt(abs({}))", "sin({})", "cos({})")


@dataclass
class Memory:
    name: str
    shape: tuple
    dtype: str
    space: str = "VMEM"
    writable: bool = True
    takes_traced_starts: bool = True


class Writer:
    """Draws a kernel on a grid (i, j, k). Steps that differ only in k share an output block."""

    def __init__(self, seed, size, cores, exact=True, bug=None):
        self.random, self.exact, self.bug = random.Random(seed), exact, bug
        self.numbers = NUMBERS if exact else NUMBERS + INEXACT
        # A float's bits show the sign of a zero, on which NumPy and the machine may differ.
        self.reinterpreted = [x for x in NUMBERS + INEXACT if "int" in x or not exact]
        self.lines, self.depth, self.names = [], 1, itertools.count()
        self.values, self.indices, self.memories = [], ["i", "j", "k"], []
        self.is_data_dependent = False  # whether data decides a branch or an address
        self.arrays, self.refs, self.in_specs, self.out_specs = [], [], [], []
        self.out_shapes, self.scratch, self.aliases = [], [], {}

        relay = self.chance(0.2)
        self.grid = [self.pick(1, 2, 3), self.pick(1, 1, 2), self.pick(1, 2, 3)]
        self.semantics = [self.pick("parallel", "arbitrary") for _ in "ij"] + ["arbitrary"]
        if relay:
            self.grid[:2], self.semantics[0] = (cores, 1), "parallel"
        self.line("i, j, k = map(tl.program_id, range(3))")
        if not exact:
            self.line("tl.when(k == 0)(lambda: tl.prng_seed(i, j))")
        self.argument("table", np.array([self.number(0, 7) for _ in range(8)], np.int32))
        self.add_inputs()
        self.add_outputs()
        self.add_scratch()
        if relay:
            self.relay()
        self.statements(size)
        for out in (memory for memory in self.memories if memory.name.startswith("out")):
            parts = (self.block(out.shape, out.dtype, 2), f"{out.name}[...]")
            self.line(f"{out.name}[...] = {self.combined(*parts, out.dtype)}")
        self.source = "\n".join([f"def body({', '.join(self.refs)}):", *self.lines])

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, odds):
        return self.random.random() < odds

    def number(self, low, high):
        return self.random.randint(low, high)

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def shape(self):
        return (self.pick(1, 2, 3), self.pick(*ROWS), self.pick(*LANES))[self.pick(0, 1, 1, 1, 2) :]

    # The operands.

    def argument(self, name, array):
        self.refs.append(name)
        self.arrays.append(array)

    def data(self, shape, dtype):
        seed = self.number(0, 999)
        if self.exact:
            return np.random.default_rng(seed).integers(-8, 9, shape).astype(DTYPES[dtype])
        return random_array(shape, dtype, seed, special=self.chance(0.3))

    def spec(self, block, indices):
        index_map = eval(f"lambda i, j, k, table: ({', '.join(indices)},)")
        return tl.BlockSpec(block, index_map, pipeline_mode=tl.Buffered(self.number(1, 4)))

    def add_inputs(self):
        for name in ("x", "y", "z")[: self.number(1, 3)]:
            dtype, block = self.pick(*self.numbers), (self.pick(8, 16, 40), self.pick(128, 256))
            counts = [self.number(1, 3) for _ in range(3)]
            ragged = self.chance(0.4) or self.bug == "unmasked edge"
            rows, lanes = (
                count * size - ragged * self.number(0, 7)
                for count, size in zip(counts[1:], block, strict=True)
            )
            terms = ("i", "j", "k", "i + k", "0", "table[i + j]", "table[k] * j", "k // 2")
            at = [f"({self.pick(*terms)}) % {count}" for count in counts]
            self.argument(name, self.data((counts[0], rows, lanes), dtype))
            self.in_specs.append(self.spec((None, *block), at))
            if not ragged or self.bug == "unmasked edge":
                self.memories.append(Memory(name, block, dtype, writable=False))
                continue
            inside = " & ".join(
                f"(tl.iota({block}, {axis}) + {at[axis + 1]} * {block[axis]} < {edge})"
                for axis, edge in enumerate((rows, lanes))
            )
            self.define(f"np.where({inside}, {name}[...], {dtype}.type(0))", block, dtype)
        self.far = Memory("far", (3, 40, 384), self.pick(*self.numbers), "HBM")
        for name, shape, dtype in (("far", self.far.shape, self.far.dtype), ("few", (4, 6), "f32")):
            self.argument(name, self.data(shape, dtype))
            self.in_specs.append(tl.BlockSpec(memory_space=tl.HBM))

    def add_outputs(self):
        outputs = []
        for number in range(self.number(1, 2)):
            dtype, block = self.pick(*self.numbers), (self.pick(8, 24), self.pick(128, 256))
            shape = [
                n * size - self.pick(0, 0, 3) for n, size in zip(self.grid, block, strict=False)
            ]
            self.out_shapes.append(tpusim.Shape(shape, dtype))
            self.out_specs.append(self.spec(block, "ij"))
            outputs.append(Memory(f"out{number}", block, dtype))
            if self.chance(0.3):
                self.aliases[len(self.arrays)] = number
                self.argument(f"old{number}", self.data(shape, dtype))
                self.in_specs.append(self.spec(block, "ij"))
                if shape == [n * size for n, size in zip(self.grid, block, strict=False)]:
                    self.memories.append(Memory(f"old{number}", block, dtype, writable=False))
        self.refs += [out.name for out in outputs]
        self.initialise(outputs)

    def add_scratch(self):
        near = Memory("near", (2, 20, 256), self.far.dtype)
        own = [near, Memory("acc", self.shape(), self.pick(*self.numbers, "bool"))]
        own += [Memory("words", (6,), "f32", "SMEM"), Memory("ints", (2, 3), "int32", "SMEM")]
        self.refs += [memory.name for memory in own] + ["shared", "sems", "baton"]
        self.scratch += [getattr(tl, m.space)(m.shape, m.dtype) for m in own]
        self.scratch += [
            tl.CMEM((*self.grid, 20, 256), near.dtype),
            tl.SemaphoreType.DMA(4),
            tl.SemaphoreType.REGULAR,
        ]
        if self.bug == "unwritten scratch":
            self.memories.append(own.pop(self.number(0, 3)))
        self.initialise(own)
        self.near, self.free_semaphores = near, [0, 1, 2, 3]

    def initialise(self, memories):
        self.line("@tl.when(k == 0)")
        self.line("def _():")
        self.depth += 1
        for memory in memories:
            if memory.space == "SMEM":
                for index in np.ndindex(memory.shape):
                    self.line(f"{memory.name}[{index}] = {self.number(-8, 8)}")
            else:
                self.line(f"{memory.name}[...] = {self.block(memory.shape, memory.dtype, 1)}")
        self.depth -= 1
        self.memories += memories

    def relay(self):
        """Each core works on what the one before it left in CMEM."""
        self.line("@tl.when(i > 0)")
        self.line("def _():")
        self.line("    tl.semaphore_wait(baton)")
        self.line("    near[0] = shared[i - 1, 0, k]")
        self.line("tl.sync_copy(near.at[1], shared.at[i, 0, k])")
        signal = "tl.semaphore_signal(baton, core_index=i + 1)"
        self.line(f"tl.when(i + 1 < tl.num_programs(0))(lambda: {signal})")

    # Expressions.

    def tamed(self, text, dtype):
        text = f"(({text}).astype(int32) % 17 - 8)" if self.exact else f"({text})"
        return f"{text}.astype({dtype})"

    def combined(self, a, b, dtype):
        if dtype == "bool":
            return f"({a} {self.pick(*'&|^')} {b})"
        if self.chance(0.25):
            return f"np.{self.pick('maximum', 'minimum')}({a}, {b})"
        return self.tamed(f"{a} {self.pick(*'++-*', *'&^' * ('int' in dtype))} {b}", dtype)

    def index(self, count):
        """A traced integer below `count`."""
        text = self.pick(*self.indices, f"table[{self.pick('i', 'k', 7)}]")
        if self.chance(0.15):
            text, self.is_data_dependent = self.block((), "int32", 1), True
        return f"({text} + {self.number(0, 9)}) % {count + (self.bug == 'out of bounds')}"

    def flag(self):
        if self.chance(0.3):
            self.is_data_dependent = True
            return self.block((), "bool", 2)
        return f"{self.index(3)} {self.pick('==', '<', '!=')} 1"

    def window(self, memory, shape, *, aligned=False):
        """An index that picks `shape` from a memory, or None."""
        rank = len(memory.shape)
        kept = sorted(self.random.sample(range(rank), min(len(shape), rank)))
        kept = list(range(rank))[rank - len(kept) :] if aligned or self.chance(0.7) else kept
        sizes = dict(zip(kept, shape, strict=False))
        if len(shape) > rank or any(size > memory.shape[axis] for axis, size in sizes.items()):
            return None
        items = []
        for axis, whole in enumerate(memory.shape):
            size, lanes = sizes.get(axis, 1), axis == rank - 1 and bool(shape)
            unit = 128 if lanes and aligned else 1
            start = self.number(0, (whole - size) // unit) * unit
            if self.chance(0.4) and memory.takes_traced_starts:
                unit = 128 if lanes else 1
                start = f"{self.index((whole - size) // unit + 1)} * {unit}"
            stride = self.pick(1, 1, 2, 3) if not (aligned or lanes) and size * 3 < whole else 1
            start = start if stride == 1 else f"({start}) % {whole - (size - 1) * stride}"
            items.append(f"tl.ds({start}, {size}, {stride})" if axis in sizes else str(start))
        return ", ".join(items)

    def view(self, memory):
        """Now and then, a memory in another shape, or its bits as integers of another width."""
        if len(memory.shape) < 2 or memory.space != "VMEM" or self.chance(0.7):
            return None
        if self.chance(0.4):
            size = math.prod(memory.shape)
            lanes = self.pick(*(n for n in (memory.shape[-1], 64, 128, 256) if size % n == 0))
            rows = self.pick(*(n for n in ROWS if size // lanes % n == 0))
            shape = (size // lanes // rows, rows, lanes)
            name, is_aligned = f"{memory.name}.reshape({shape})", lanes == memory.shape[-1]
            return Memory(name, shape, memory.dtype, takes_traced_starts=is_aligned)
        old, new = format_of(memory.dtype), format_of(self.pick("int32", "uint16", "int8", "int4"))
        *leading, rows, lanes = memory.shape
        if memory.dtype not in self.reinterpreted or rows * old.bits % new.bits:
            return None
        shape = (*leading, rows * old.bits // new.bits, lanes)
        return Memory(f"{memory.name}.bitcast({new})", shape, new.name)

    def leaf(self, shape, dtype):
        sources = [*self.values, *self.memories]
        self.random.shuffle(sources)
        sources = sources[-2:] + sources if self.chance(0.9) else []
        for source in sources:
            if source.space == "value":
                if len(source.shape) < len(shape) or (not shape and self.chance(0.5)):
                    continue
                sizes = (None,) * (len(source.shape) - len(shape)) + shape
                slack = [whole - (n or 1) for whole, n in zip(source.shape, sizes, strict=True)]
                if min(slack, default=0) < 0:
                    continue
                starts = [self.number(0, room) for room in slack]
                items = [f"{a}:{a + n}" if n else str(a) for a, n in zip(starts, sizes)]  # noqa: B905
                return f"{source.name}[{', '.join(items) or '()'}].astype({dtype})"
            if (view := self.view(source)) and (at := self.window(view, shape)):
                return self.tamed(f"{view.name}[{at}]", dtype)
            if not (shape and source.space == "SMEM") and (at := self.window(source, shape)):
                return f"{source.name}[{at}].astype({dtype})"
        if not shape:
            return f"np.add({self.pick(*self.indices)} % 8, k * 0).astype({dtype})"
        if self.chance(0.3):
            captured = f"(np.arange({math.prod(shape)}).reshape({shape}) % 13 - 6).astype(int32)"
            return f"({captured} + k % 2).astype({dtype})"
        return f"(tl.iota({shape}, {self.number(0, len(shape) - 1)}) % 9).astype({dtype})"

    def block(self, shape, dtype, depth):
        """An expression of this shape and dtype."""
        if depth <= 0:
            return self.leaf(shape, dtype)

        def sub(shape=shape, dtype=dtype):
            return self.block(tuple(shape), dtype, depth - self.pick(1, 1, 2))

        def resized(size):
            return (*shape[:axis], size, *shape[axis + 1 :])

        kinds = ["binary", "binary", "cast", "select", "curve", "reduce", "compare"]
        kinds += ["broadcast", "transpose", "reshape", "slice", "join", "roll"] * bool(shape)
        kinds += (
            ["gather", "rotate"] * bool(shape) + ["bitcast", "pack"] + ["random"] * (not self.exact)
        )
        kind = self.pick(*kinds, *["dot", "dot"] * (len(shape) == 2))
        other, axis = self.pick(*self.numbers), self.number(0, max(len(shape) - 1, 0))
        narrower = [self.pick(n, n, 1) for n in shape][self.number(0, len(shape)) :]
        if kind == "binary":
            return self.combined(sub(), sub(narrower), dtype)
        if kind == "cast":
            return f"{sub(dtype=self.pick(*self.numbers, 'bool'))}.astype({dtype})"
        if kind == "compare":
            relation = self.pick("<", "<=", "==", "!=", ">")
            return f"({sub(dtype=other)} {relation} {sub(narrower, other)}).astype({dtype})"
        if kind == "select":
            return f"np.where({sub(narrower, 'bool')}, {sub()}, {sub(narrower)})[()]"
        if kind == "curve":
            curve = "np." + self.pick(*CURVES).format(sub(dtype="f32"))
            return self.tamed(f"np.rint({curve} * 5)" if self.exact else curve, dtype)
        if kind == "reduce":
            axis, name = self.number(0, len(shape)), self.pick("sum", "sum", "max", "min", "argmax")
            size = self.pick(*(LANES if axis == len(shape) else ROWS))
            if len(shape) > 2 or math.prod(shape) * size > 40_000:
                return sub()
            operand = sub((*shape[:axis], size, *shape[axis:]), self.pick("f32", "int32"))
            return self.tamed(f"{operand}.{name}({axis})", dtype)
        if kind == "dot":
            inner, other = self.pick(*LANES[:-1]), self.pick(*FLOATS, "int8")
            return self.tamed(
                f"dot({sub((shape[0], inner), other)}, {sub((inner, shape[1]), other)})", dtype
            )
        if kind == "bitcast":
            source, target = (format_of(self.pick(*self.reinterpreted)) for _ in range(2))
            if len(shape) < 2 or shape[-2] * target.bits % source.bits:
                source, rows = format_of(f"int{target.bits}"), shape
            else:
                rows = (*shape[:-2], shape[-2] * target.bits // source.bits, shape[-1])
            operand = f"{sub(rows, 'int32' if self.exact else other)}.astype({source})"
            return self.tamed(f"tl.bitcast({operand}, {target})", dtype)
        if kind == "pack":
            wide, packed = self.pick(("f32", "bf16"), ("int32", "int16"), ("int8", "int4"))
            both = f"tl.pack_elementwise([{sub(dtype=wide)}, {sub(dtype=wide)}], {packed})"
            one = f"tl.unpack_elementwise({both}, {self.pick(0, 1)}, {packed}, {wide})"
            return self.tamed(one, dtype)
        if kind == "random":
            return f"(tl.prng_random_bits({shape}) >> 27).astype({dtype})"
        if kind == "gather":
            size = self.pick(*(LANES if axis == len(shape) - 1 else ROWS if axis else (2, 3)))
            picks = f"{sub(dtype='int32')} * 37 % {size}"
            return f"np.take_along_axis({sub(resized(size))}, {picks}, {axis})"
        if kind == "rotate":
            return f"np.roll({sub()}, {self.index(9)} * 43 - 50, {axis})"
        if kind == "broadcast":
            return f"np.broadcast_to({sub(narrower)}, {shape})"
        if kind == "transpose":
            order = self.random.sample(range(len(shape)), len(shape))
            return f"{sub([shape[order.index(a)] for a in range(len(shape))])}.transpose({order})"
        if kind == "reshape":
            size = math.prod(shape)
            last = self.pick(*(n for n in (*LANES, *shape, size) if size % n == 0))
            return f"{sub((size // last, last))}.reshape({shape})" if size < 3000 else sub()
        if kind == "slice":
            start, step = self.number(0, 9), self.pick(1, 1, 2, -1)
            picked = f"{start}::{step}" if step > 0 else f":{start}:-1"
            operand = sub(resized(start + shape[axis] * abs(step) + (step < 0)))
            return f"{operand}[{':, ' * axis}{picked}]"
        if kind == "roll" or shape[axis] == 1:
            return f"np.roll({sub()}, {self.number(-9, 9)}, {axis})"
        cut = self.number(1, shape[axis] - 1)
        return f"np.concatenate([{sub(resized(cut))}, {sub(resized(shape[axis] - cut))}], {axis})"

    # Statements.

    def define(self, text, shape, dtype):
        name = f"v{next(self.names)}"
        self.line(f"{name} = {text}")
        self.values.append(Memory(name, shape, dtype, "value"))

    def statements(self, count):
        for _ in range(count):
            nested = (self.when, self.cond, self.loop, self.loop, self.copy, self.copy)
            self.pick(self.assign, self.store, self.store, *nested * (count > 1))(count // 2)

    def assign(self, _):
        shape, dtype = self.pick(self.shape(), self.shape(), ()), self.pick(*self.numbers, "bool")
        self.define(self.block(shape, dtype, 3), shape, dtype)

    def store(self, _):
        memory = self.pick(*(memory for memory in self.memories if memory.writable))
        view = self.view(memory)  # an exact kernel keeps its values small, so it stores no bits
        memory = view if view and not (self.exact and view.dtype != memory.dtype) else memory
        shape = tuple(self.pick(n, self.number(1, n)) for n in memory.shape)
        shape = () if memory.space == "SMEM" else shape[self.pick(0, 0, 0, 1, 3) :]
        if at := self.window(memory, shape):
            self.line(f"{memory.name}[{at}] = {self.block(shape, memory.dtype, 2)}")

    def function(self, count, types=(), *, takes=False, counter=None):
        """A nested function that gives values of `types`, and may take them. Gives its name."""
        name, outer = f"fn{next(self.names)}", (self.values[:], self.indices[:])
        self.line(f"def {name}({f'{counter}, carry' if takes else ''}):")
        self.depth += 1
        self.indices += [counter] * takes
        for place, kind in enumerate(types if takes else ()):
            self.define(f"carry[{place}]", *kind)
        carried = self.values[len(outer[0]) :]
        self.statements(count)
        results = []
        for place, (shape, dtype) in enumerate(types):
            same = [v.name for v in self.values if (v.shape, v.dtype) == (shape, dtype)]
            text = self.pick(*same) if same and self.chance(0.4) else self.block(shape, dtype, 1)
            if takes and self.chance(0.5):
                text = self.combined(text, carried[place].name, dtype)
            results.append(text)
        self.line(f"return [{', '.join(results)}]")
        self.depth -= 1
        self.values, self.indices = outer
        return name

    def types(self):
        types = [(self.pick(self.shape(), ()), self.pick(*self.numbers, "bool")) for _ in range(2)]
        return [self.pick(*types) for _ in range(self.number(0, 3))]

    def unpack(self, call, types):
        name = f"r{next(self.names)}"
        self.line(f"{name} = {call}")
        for place, kind in enumerate(types):
            self.define(f"{name}[{place}]", *kind)

    def when(self, count):
        self.line(f"tl.when({self.flag()})({self.function(count)})")

    def cond(self, count):
        types = self.types()
        sides = [self.function(count, types) for _ in range(2)]
        self.unpack(f"tl.cond({self.flag()}, {', '.join(sides)})", types)

    def loop(self, count):
        types = self.types()
        body = self.function(count, types, takes=True, counter=f"n{next(self.names)}")
        first = f"[{', '.join(self.block(*kind, 0) for kind in types)}]"
        end = self.pick(2, 3, self.index(4))
        if self.chance(0.3):
            step = f"lambda s: (s[0] + 1, {body}(*s))"
            call = f"tl.while_loop(lambda s: s[0] < {end}, {step}, (k % 2, {first}))[1]"
        else:
            unroll = end == 2 and self.chance(0.5)
            call = f"tl.fori_loop({self.pick(0, 0, 1)}, {end}, {body}, {first}, unroll={unroll})"
        self.unpack(call, types)

    def copy(self, count):
        """A DMA, with other work between its start and its wait."""
        words = next((memory for memory in self.memories if memory.name == "words"), None)
        if self.near not in self.memories or not words or not self.free_semaphores:
            return self.store(count)
        shape = (self.pick(1, 2), self.pick(1, 8, 13, 20), self.pick(128, 256))[self.pick(0, 1) :]
        held, target = self.near, f"near.at[{self.window(self.near, shape, aligned=True)}]"
        source = f"far.at[{self.window(self.far, shape, aligned=True)}]"
        route = self.pick("HBM", "HBM", "CMEM", "SMEM", "traced size", "strided")
        if route in ("traced size", "strided"):
            count_of_rows = self.index(7) if route == "traced size" else self.number(1, 6)
            steps = (self.pick(1, 2, 3) if route == "strided" else 1 for _ in range(2))
            rows = [f"tl.ds({self.index(3)}, {count_of_rows}, {step})" for step in steps]
            source, target = f"far.at[1, {rows[0]}, 128:]", f"near.at[{self.index(2)}, {rows[1]}]"
        elif route == "SMEM":
            held, source, target = words, f"few.at[{self.index(4)}]", "words"
        elif route == "CMEM" and "baton" not in "".join(self.lines):
            self.line(f"shared[i, j, k] = {self.block((20, 256), held.dtype, 1)}")
            source, target = "shared.at[i, j, k]", f"near.at[{self.index(2)}]"
        name, semaphore = f"c{next(self.names)}", self.free_semaphores.pop()
        self.line(f"{name} = tl.async_copy({source}, {target}, sems.at[{semaphore}])")
        if self.bug != "missing wait":
            self.memories.remove(held)
        self.statements(count)
        self.line(f"{name}.wait()")
        self.memories += [held] * (held not in self.memories)
        return self.free_semaphores.append(semaphore)

    # Running it.

    def __repr__(self):
        return f"# grid {self.grid}, {self.semantics}\n{self.source}"

    def body(self, language, dot):
        names = {"np": np, "tl": language, "dot": dot, **DTYPES}
        exec(compile(self.source, "drawn.py", "exec"), names)
        return names["body"]

    def kernel(self):
        return tl.kernel(
            self.body(tl, np.matmul),
            self.out_shapes,
            grid=self.grid,
            in_specs=self.in_specs,
            out_specs=self.out_specs,
            scratch_shapes=self.scratch,
            dimension_semantics=self.semantics,
            num_scalar_prefetch=1,
            input_output_aliases=self.aliases,
        )

    def expected(self):
        """The outputs, from running the steps in order on NumPy arrays."""
        table, *inputs = self.arrays
        outputs = [np.zeros(out.shape, out.dtype) for out in self.out_shapes]
        padded = [np.pad(x, [(0, 8)] * x.ndim) for x in (*inputs, *outputs)]
        scratch = [np.zeros(s.type.shape, s.type.dtype) for s in self.scratch]
        for step in np.ndindex(*self.grid):
            blocks = [
                _block(array, spec, step, table) if spec.index_map else original
                for array, original, spec in zip(
                    padded, inputs + outputs, self.in_specs + self.out_specs, strict=True
                )
            ]
            body = self.body(_eager(step, self.grid), lambda a, b: a.astype(int) @ b.astype(int))
            body(*map(_EagerRef, (table, *blocks, *scratch)))
        return [
            array[tuple(map(slice, out.shape))]
            for array, out in zip(padded[len(inputs) :], outputs, strict=True)
        ]


def _block(array, spec, step, table):
    pairs = zip(spec.index_map(*step, table), spec.block_shape, strict=True)
    return array[tuple(slice(i * n, (i + 1) * n) if n else i for i, n in pairs)]


class _EagerRef:
    def __init__(self, array, shape=None):
        self.at, self.shape = array, shape or array.shape

    def __getitem__(self, index):
        return self.at.reshape(self.shape)[index].copy()

    def __setitem__(self, index, value):
        seen = self.at.reshape(self.shape)  # a copy, for a block of a wider array
        seen[index] = value
        self.at[...] = seen.reshape(self.at.shape)

    def reshape(self, shape):
        return _EagerRef(self.at, shape)

    def bitcast(self, dtype):
        return _EagerRef(bitcast_rows(self.at, dtype))


def _eager(step, grid):
    """The language, as ordinary Python."""

    def while_loop(condition, body, carry):
        while condition(carry):
            carry = body(carry)
        return carry

    def fori_loop(lower, upper, body, carry, unroll):
        for index in range(lower, upper):
            carry = body(index, carry)
        return carry

    def copy(source, target, _=None):
        getattr(target, "at", target)[...] = source
        return SimpleNamespace(wait=lambda: None)

    return SimpleNamespace(
        program_id=lambda axis: np.int32(step[axis]),
        num_programs=grid.__getitem__,
        ds=lambda start, size, stride: slice(start, start + size * stride, stride),
        iota=lambda shape, axis: np.indices(shape, np.int32)[axis],
        bitcast=lambda x, dtype: bitcast_rows(x, dtype) if x.ndim > 1 else x.view(dtype),
        pack_elementwise=lambda xs, packed: [x.astype(packed) for x in xs],
        unpack_elementwise=lambda fields, index, _, wide: fields[index].astype(wide),
        when=lambda flag: lambda body: body() if flag else None,
        cond=lambda flag, taken, other: taken() if flag else other(),
        while_loop=while_loop,
        fori_loop=fori_loop,
        async_copy=copy,
        sync_copy=copy,
        semaphore_wait=lambda *_: None,
        semaphore_signal=lambda *_, **__: None,
    )


@st.composite
def kernels(draw, *, exact=True, buggy=False):
    """A `Writer`, and a chip to run its kernel on."""
    chip = draw(chips(sizes=(32, 48, 100, 128)))
    bug = draw(st.sampled_from(BUGS)) if buggy else None
    return Writer(
        draw(st.integers(0, 2**32)), draw(st.integers(1, 5)), chip.cores, exact, bug
    ), chip
