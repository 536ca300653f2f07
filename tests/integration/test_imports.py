"""The import graph of the package. import-linter checks the order of its subpackages, but not cycles within one."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import betahat

PACKAGE_DIRECTORY = Path(betahat.__file__).parent


def to_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")


def iter_imported_modules(path, module_names):
    """Lazy and function-level imports count too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in module_names else node.module


def test_modules_have_no_import_cycle():
    paths = {to_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    graph = {name: paths.keys() & iter_imported_modules(path, paths) for name, path in paths.items()}
    import_order = list(TopologicalSorter(graph).static_order())  # raises CycleError, which lists the cycle
    assert import_order.index("betahat.estimate") < import_order.index("betahat.fit")
