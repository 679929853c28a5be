"""Where a module's compiled code is kept: a folder that changes whenever its sources do."""

import hashlib
import os
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from (tpusim[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def cache_folder(module: str) -> str:
    """A folder named after the source of `module` and all it imports; empty if none is writable.

    Numba's own check misses edits to callees in other files.
    """
    sources: dict[Path, bytes] = {}
    _gather_sources(Path(sys.modules[module].__file__ or ""), sources)
    digest = hashlib.sha256(b"".join(sources[path] for path in sorted(sources))).hexdigest()
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        root = Path(os.environ.get("NUMBA_CACHE_DIR") or home) / "tpusim"
        folder = root / f"{module}-{digest[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return ""
    return str(folder)


def _gather_sources(path: Path, sources: dict[Path, bytes]) -> None:
    if path in sources or not path.is_file():
        return
    sources[path], imports = _read_source(path)
    for imported in imports:
        _gather_sources(imported, sources)


@cache
def _read_source(path: Path) -> tuple[bytes, list[Path]]:
    source = path.read_bytes()
    imports = []
    for module, names in _IMPORT.findall(source.decode()):
        base = _PACKAGE.joinpath(*module.split(".")[1:])
        if base.is_dir():
            imports.append(base / "__init__.py")
            imports += [base / f"{name}.py" for name in re.findall(r"\w+", names)]
        else:
            imports.append(base.with_suffix(".py"))
    return source, imports
