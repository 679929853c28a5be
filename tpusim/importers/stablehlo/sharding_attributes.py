"""Finds the shardings in a module's attributes, as text that needs nothing else of the module."""

import re
from typing import Any

from tpusim.importers.stablehlo.mlir_bindings import ir, sdy
from tpusim.importers.stablehlo.module import Devices

_NAMES = ("sharding", "sdy.sharding", "mhlo.sharding", "backend_config")
_SYMBOL = re.compile(r'(?:(?<=<)|(?<=mesh = ))@([\w.$-]+|"[^"]*")')
_OF_A_TUPLE = re.compile(r"\{(?:[^{}]|\{[^{}]*\})*\}")


class Shardings:
    def __init__(self, module: ir.Module) -> None:
        operations = (each.operation for each in module.body.operations)
        self._meshes = {
            str(op.attributes["sym_name"]).strip('"'): str(op.attributes["mesh"])
            for op in operations
            if op.name == "sdy.mesh"
        }
        self._counts = dict(module.operation.attributes)
        self._tilings: dict[str, None] = {}

    @property
    def devices(self) -> Devices:
        """Once every sharding has been read."""
        given = (self._counts.get(f"mhlo.num_{name}") for name in ("replicas", "partitions"))
        replicas, partitions = (x.value if isinstance(x, ir.IntegerAttr) else 1 for x in given)
        return Devices(max(replicas, 1), max(partitions, 1), tuple(self._tilings))

    def of(self, among: ir.OpAttributeMap | ir.DictAttr, count: int) -> list[str]:
        """For each of an operation's results, or for one argument. One that has none is empty."""
        attributes, found = {name: among[name] for name in _NAMES if name in among}, []
        if (given := attributes.get("sharding", attributes.get("sdy.sharding"))) is not None:
            found = self.listed(given)
        elif isinstance(given := attributes.get("mhlo.sharding"), ir.StringAttr):
            text = given.value_bytes.decode(errors="replace")
            found = _OF_A_TUPLE.findall(text[1:-1]) if text.startswith("{{") else [text]
            self._tilings.update(dict.fromkeys(found))
            open_dims = re.search(
                r"unspecified_dims=\[[\d,]*\]", str(attributes.get("backend_config"))
            )
            found = [f"{each} {open_dims[0]}" if open_dims else each for each in found]
        return found if len(found) == count else [""] * count

    def of_signature(self, function: ir.Operation) -> tuple[list[str], list[str]]:
        """Of a function's arguments, and of its results."""

        def each(name: str) -> list[str]:
            given: Any = dict(function.attributes).get(name, ())
            return [self.of(x, 1)[0] for x in given]

        return each("arg_attrs"), each("res_attrs")

    def listed(self, attribute: ir.Attribute) -> list[str]:
        """Shardy's, of several values or of one."""
        is_list = sdy.TensorShardingPerValueAttr.isinstance(attribute)
        each = sdy.TensorShardingPerValueAttr(attribute).shardings if is_list else [attribute]
        return [self.with_meshes(str(sharding)) for sharding in each]

    def with_meshes(self, text: str) -> str:
        """With the mesh's definition in place of its name."""
        return _SYMBOL.sub(lambda x: self._meshes.get(x[1].strip('"'), x[1]), text)
