"""Whatever a message, a docstring, a comment or a help text tells the reader to look at exists."""

import ast
import io
import pkgutil
import re
import tokenize
import tomllib
from functools import cache
from itertools import takewhile
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer

from tpusim.cli.app import app
from tpusim.emulator.pytest_plugin import pytest_addoption

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    path
    for folder in ("tpusim", "kernels")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".toml", ".html")
)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PACKAGES = {"tl": "lang", **{x: x for x in ("nn", "kernels", "pod", "fleet", "sparsecore")}}
HOLE = "\0"  # stands for what an f-string fills in

FILE = re.compile(
    r"(?<![\w/.-])((?:docs|examples|benchmarks|notebooks)/[\w/-]+\.\w+|[A-Z]+\.md)(?:#([\w-]+))?"
)
EXTRA = re.compile(r"""(?:\btpusim|['" ]\.)\[([\w,]+)\]""")
FROM_PYPI = re.compile(r"""(?:pipx?|uv) (?:install|add) (?:-\S+ )*['"]?tpusim\b""")
COMMAND = re.compile(r"""(?:`|: |\$ )tpusim ([^`\n"]+)""")
FLAG = re.compile(r"(?<![\w(-])--[a-z][a-z-]*(?![\w:\0-])")
NAME = re.compile(rf"(?<![\w./-])(tpusim|{'|'.join(PACKAGES)})((?:\.[A-Za-z_]\w*)+)(?![\w\0])")


def texts(path):
    """A file's strings and comments. Those of a file that is not Python are all of it."""
    source = path.read_text("utf-8")
    if path.suffix != ".py":
        return [source]
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = [token.string for token in tokens if token.type == tokenize.COMMENT]
    return [*comments, *strings(ast.parse(source))]


def strings(node):
    if isinstance(node, ast.JoinedStr):
        yield "".join(x.value if isinstance(x, ast.Constant) else HOLE for x in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


@cache
def root_command():
    return typer.main.get_command(app)


def flags_of(command):
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return own.union(["--help"], *map(flags_of, getattr(command, "commands", {}).values()))


@cache
def all_flags():
    """Those of the command line, and those that the plugin adds to pytest's."""
    pytest_addoption(parser := Mock())
    added = parser.getgroup().addoption.call_args_list
    return flags_of(root_command()) | {call.args[0] for call in added}


def is_command(line):
    command = root_command()
    for word in takewhile(lambda word: word[0] not in f"-{HOLE}", line.split()):
        if hasattr(command, "commands") and not (command := command.commands.get(word)):
            return False
    return set(FLAG.findall(line)) <= flags_of(command)


def is_file(name, anchor):
    if not (ROOT / name).is_file():
        return False
    headings = re.findall(r"^#+ (.*)", (ROOT / name).read_text("utf-8"), re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return not anchor or anchor in anchors


def is_name(package, rest):
    try:
        pkgutil.resolve_name(
            f"tpusim.{PACKAGES[package]}{rest}" if package in PACKAGES else package + rest
        )
    except (ImportError, AttributeError):
        return False
    return True


def bad_installs(text):
    yield from FROM_PYPI.findall(text)
    yield from (x[0] for x in EXTRA.finditer(text) if not set(x[1].split(",")) <= set(EXTRAS))


def dead_ends(text):
    yield from bad_installs(text)
    yield from (x[0] for x in FILE.finditer(text) if not is_file(*x.groups()))
    yield from (x[0] for x in COMMAND.finditer(text) if not is_command(x[1]))
    yield from (x for x in FLAG.findall(text) if x not in all_flags())
    yield from (x[0] for x in NAME.finditer(text) if not is_name(*x.groups()))


def test_what_the_source_cites_exists():
    found = [
        f"{path.relative_to(ROOT)}: {cited}"
        for path in SOURCES
        for text in texts(path)
        for cited in dead_ends(text)
    ]
    assert not found, "\n".join(found)


def test_the_links_and_the_installs_of_the_manual_exist():
    found = []
    for page in PAGES:
        text = page.read_text("utf-8")
        found += [f"{page.name}: {cited}" for cited in bad_installs(text)]
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = page.parent / name if name else page
            if not (is_file(target, anchor) if anchor else target.exists()):
                found.append(f"{page.name}: {name}#{anchor}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("alive", "dead"),
    [
        ("see docs/graphs.md.", "see docs/graph-text.md."),
        ("docs/graphs.md#the-passes", "docs/graphs.md#the-parses"),
        ("pip install '.[jax]'", "pip install '.[jacks]'"),
        ("pip install 'jax<0.11'", "pip install -U 'tpusim[jax]'"),
        ("use `tpusim fleet goodput`", "use `tpusim fleet badput`"),
        ("Try: tpusim run matmul --check", "Try: tpusim chips --check"),
        ("or --timing-only", "or --timing-alone"),
        ("use tl.when", "use tl.unless"),
        ("use nn.softmax(x)", "use nn.hardmax(x)"),
        ("such as tpusim.kernels.matmul", "such as tpusim.kernels.gemv"),
    ],
)
def test_each_kind_of_dead_end_is_found(alive, dead):
    assert not list(dead_ends(alive)) and list(dead_ends(dead))
