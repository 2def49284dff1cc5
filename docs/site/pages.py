"""MkDocs hooks for the pages that are no files in docs/: the README as the front page, and the API reference."""

import ast
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "atb_py"
LICENCE = "licenses/xsimd.txt"  # the README links to it
IMPORTS = "The examples assume `import torch`, `from torch import ones, tensor, zeros` and `import atb_py as atb`."
# Each page's title and what it begins with.
REFERENCE = {
    "graphs": ("Graphs and models", "What traces, plans and runs a graph or a language model."),
    "calls": ("Unit calls", "[Operators](../operators.md#unit-calls) says what these have in common."),
    "params": (
        "Params and enums",
        "[Operators](../operators.md) has the fields of each Param, and the enums' members.",
    ),
    "extend": (
        "atb.extend",
        "[Adding an operation](../extending.md) shows these names at work. Import each from its module.",
    ),
}


def on_config(config):
    """The navigation is the README's table of pages, so that there is only one list of them."""
    rows = re.findall(r"^\| \[(.+?)\]\(docs/(\S+\.md)\) \|", _readme(), re.MULTILINE)
    reference = [{title: f"reference/{page}.md"} for page, (title, _) in REFERENCE.items()]
    config.nav = [{"Home": "index.md"}, *({title: path} for title, path in rows), {"API reference": reference}]


def on_files(files, config):
    pages = {"index.md": _readme().replace("](docs/", "]("), LICENCE: (ROOT / LICENCE).read_text("utf-8")}
    entries = {page: [] for page in REFERENCE} | {"extend": list(_extend_entries())}
    for module, name in sorted(_exports(), key=lambda export: export[1].lower()):
        # A Param's constructor is (*values, **named), which tells nothing.
        options = "merge_init_into_class: false" if name.endswith("Param") else ""
        entries[_page_of(module, name)].append(_entry(f"atb_py.{name}", options))
    for page, (title, introduction) in REFERENCE.items():
        pages[f"reference/{page}.md"] = "\n\n".join([f"# {title}", introduction, IMPORTS, *entries[page]])
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))


def _readme():
    return (ROOT / "README.md").read_text("utf-8")


def _imports(path):
    nodes = ast.parse(path.read_text("utf-8")).body
    return [(node.module, alias) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]


def _exports():
    """The package exports a name as `x as x`."""
    imports = _imports(PACKAGE / "__init__.py")
    return [(module, alias.name) for module, alias in imports if alias.asname == alias.name != "extend"]


def _page_of(module, name):
    if module.startswith("atb_py.ops.") and name.islower():
        return "calls"
    return "params" if module.startswith("atb_py.ops.") or name.endswith(("Param", "Format")) else "graphs"


def _extend_entries():
    for path in sorted(PACKAGE.glob("extend/[!_]*.py")):
        module = f"atb_py.extend.{path.stem}"
        yield f"## {module}"
        for name in sorted((alias.name for _, alias in _imports(path)), key=str.lower):
            # Most members of these classes are private; docs/extending.md lists the others.
            members = "show_if_no_docstring: true" if name == "checks" else "members: false"
            yield _entry(f"{module}.{name}", f"heading_level: 3, {members}")


def _entry(path, options):
    return f"::: {path}\n    options: {{{options}}}"
