"""The digest of a plugin's code."""

import ast
import hashlib
import inspect
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from guidekit.plugin.base import Plugin


def code_digest(plugin: Plugin) -> str:
    """Changes with the plugin's file, and with each local module that it imports, however deep.

    Installed libraries and guidekit itself are left out, since their versions are recorded.
    """
    files: set[Path] = set()
    with suppress(OSError, TypeError):  # a class from a notebook has no file
        file = Path(inspect.getfile(type(plugin))).resolve()
        _add_with_imports(file, _Modules(file, type(plugin).__module__), files)
    hashes = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()[:16]


class _Modules:
    """Finds the files of local modules without running them."""

    def __init__(self, file: Path, module: str) -> None:
        self._package = module.partition(".")[0]
        depth = module.count(".") + (file.name == "__init__.py")
        self._home = file.parents[depth]
        sites = [*site.getsitepackages(), site.getusersitepackages()]
        self._sites = [Path(folder).resolve() for folder in sites]

    def files(self, name: str) -> list[Path]:
        """What `import name` runs."""
        top = name.partition(".")[0]
        if top == "guidekit" or top in sys.stdlib_module_names:
            return []
        for folder in self._folders(top):
            is_a_library = top != self._package and any(map(folder.is_relative_to, self._sites))
            if not is_a_library and (found := _files_under(folder, name)):
                return found
        return []

    def _folders(self, top: str) -> Iterator[Path]:
        """Beside the plugin, and then where Python finds the module."""
        yield self._home
        with suppress(ValueError):  # as for `__main__`, which has no spec
            if spec := find_spec(top):
                places = spec.submodule_search_locations or filter(None, [spec.origin])
                yield from (Path(place).resolve().parent for place in places)


def _add_with_imports(file: Path, modules: _Modules, files: set[Path]) -> None:
    if file in files:
        return
    source = file.read_bytes()
    files.add(file)
    with suppress(SyntaxError):  # in a module that is never run
        for level, name in _imports(ast.parse(source)):
            found = _files_under(file.parents[level - 1], name) if level else modules.files(name)
            for other in found:
                _add_with_imports(other, modules, files)


def _imports(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """The leading dots and the name of all that may be a module, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield node.level, ".".join(filter(None, [node.module, alias.name]))


def _files_under(folder: Path, name: str) -> list[Path]:
    """For `a.b`, those of a.py, a/__init__.py, a/b.py and a/b/__init__.py that exist."""
    files = []
    for part in name.split("."):
        files += [folder / f"{part}.py", folder / part / "__init__.py"]
        folder /= part
    return [file for file in files if file.is_file()]
