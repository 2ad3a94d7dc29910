"""The files that a Python file imports from its own folder, found without running any of them."""

import ast
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

_OF_THE_TOOLKIT = {"ct_core", "ct_peers", "ct_studies", "ct_theory", "custom_envs"}
_IMPORTING = {"import_module", "__import__", "run_module", "run_path", "spec_from_file_location"}


def helpers_of(file: Path) -> list[Path]:
    """Those that it imports itself or through one another, at once or in a function.

    If one of them imports by a name that it works out, all the modules of the folder count.
    """
    found = {file}
    unread = [file]
    while unread:
        for module in _imported_by(unread.pop(), file.parent):
            new = set(filter(Path.is_file, _files_of(module, file.parent))) - found
            found |= new
            unread += new
    return sorted(found - {file})


def _imported_by(file: Path, folder: Path) -> Iterator[list[str]]:
    """The parts of each module's name. A part "*" stands for any."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # it is compiled, or will fail before it imports anything
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(folder).parts[: -node.level] if node.level else ()
            parent = [*package, *filter(None, (node.module or "").split("."))]
            yield from ([*parent, alias.name] for alias in node.names)
        elif getattr(node, "attr", getattr(node, "id", None)) in _IMPORTING:
            yield from ([own.stem] for own in folder.glob("*.py"))
            packages = (own.parent for own in folder.glob("*/__init__.py"))
            inner = (own for package in packages for own in package.rglob("*.py"))
            yield from ([*own.relative_to(folder).parent.parts, own.stem] for own in inner)


def _files_of(module: list[str], folder: Path) -> Iterator[Path]:
    """Importing a.b runs the package a, and then b."""
    if module[0] in _OF_THE_TOOLKIT:  # beside a file in a clone
        return
    for depth in range(1, len(module) + 1):
        stem = "/".join(module[:depth])
        for suffix in all_suffixes():
            yield from folder.glob(f"{stem}{suffix}")
            yield from folder.glob(f"{stem}/__init__{suffix}")
