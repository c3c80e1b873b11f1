"""Find plugins by entry point or in files, and build them from what users type."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from guidekit.plugin.base import HOOK_VERSION, Plugin
from guidekit.plugin.importing import import_file
from guidekit.support.errors import GuidekitError, brief, crash, listing
from guidekit.support.files import PathLike, as_list

Spec = str | Mapping[str, Any] | Plugin
PluginFiles = PathLike | Iterable[PathLike]
P = TypeVar("P", bound=Plugin)
_DEFAULTS_OF = {"uniform": "masked"}  # both mix log-probabilities, so the same scales suit them

# The functions by which a module lists its plugins, with their kind and its base class.
_LISTS = {
    "guidance_methods": ("guidance method", "Guidance"),
    "schedules": ("schedule", "Schedule"),
    "orders": ("order", "Order"),
    "metrics": ("metric", "Metric"),
    "families": ("family", "Family"),
}
# One key=value, where the value is in quotes or runs to the next comma.
_OPTION = re.compile(r"""([^,=]*)=\s*(?:"(.*?)"|'(.*?)'|([^,]*?))\s*(?:,|$)""", re.DOTALL)
_log = logging.getLogger(__name__)


class Registry:
    """The installed plugins, and those of the given files. Each kind has its own names.

    An installed plugin that is broken gets a warning. A file was asked for, so it gets an error.
    """

    def __init__(self, files: PluginFiles = ()) -> None:
        self.files = [str(path) for path in as_list(files)]
        self.origins: dict[type[Plugin], str] = {}
        points = [
            (point.dist.name if point.dist else "", point)
            for point in entry_points(group="guidekit")
        ]
        built_in_first = sorted(points, key=lambda pair: (pair[0] != "guidekit", pair[1].name))
        for package, point in built_in_first:
            try:
                self._add(point.load, package, f"{point.name} of {package}")
            except GuidekitError as error:
                _log.warning("%s; it is left out", error)
        for path in dict.fromkeys(self.files):
            self._add(partial(import_file, Path(path)), path, path)

    def _add(self, load: Callable[[], Any], origin: str, title: str) -> None:
        try:
            classes = _registered(load())
        except (Exception, SystemExit) as error:
            raise GuidekitError(f"cannot load the plugin {title}: {crash(error)}") from error
        for cls in classes:
            rival = next((other for other in self.origins if _same_name(other, cls)), None)
            if rival and not _same_source(rival, cls):
                raise GuidekitError(
                    f"two plugins are named {cls.name}, one from {self.origins[rival]} "
                    f"and one from {origin}; rename the second"
                )
            if not rival:
                self.origins[cls] = origin

    def of_kind(self, kind: type[P]) -> dict[str, type[P]]:
        return {cls.name.casefold(): cls for cls in self.origins if issubclass(cls, kind)}

    def find(self, name: str, kind: type[P]) -> type[P]:
        classes, word = self.of_kind(kind), kind._kind
        if name.casefold() not in classes:
            raise GuidekitError(
                f"no {word} {brief(name)}; {plural(word)}: {listing(sorted(classes))}"
            )
        return classes[name.casefold()]

    def find_spec(self, spec: Spec, kind: type[P]) -> type[P]:
        return type(spec) if isinstance(spec, kind) else self.find(str(parse(spec)["name"]), kind)

    def create(self, spec: Spec, kind: type[P], process: str = "", /, **overrides: Any) -> P:
        """A plugin from `NAME:key=value,...`, from a mapping with a `name`, or from an instance.

        Options that are not given take their defaults for `process`.
        """
        if isinstance(spec, kind) and not overrides:
            return spec
        cls = self.find_spec(spec, kind)
        given = spec.values() if isinstance(spec, kind) else parse(spec)
        given.pop("name", None)
        typed = {f"{key}={value}".lower() for key, value in given.items()}
        defaults = {}
        for key, about in cls.describe().items():
            for other in typed & about.get("by_option", {}).keys():
                defaults[key] = about["by_option"][other]
            for name in (_DEFAULTS_OF.get(process), process):
                if name in about.get("by_process", ()):
                    defaults[key] = about["by_process"][name]
        try:
            return cls.create(defaults | given | overrides, cls.name)
        except GuidekitError:
            raise
        except Exception as error:
            raise GuidekitError(f"{cls.name}: {crash(error)}") from error


def as_registry(plugins: PluginFiles | Registry) -> Registry:
    return plugins if isinstance(plugins, Registry) else Registry(plugins)


def plural(word: str) -> str:
    return word[:-1] + "ies" if word.endswith("y") else word + "s"


def parse(spec: Any) -> dict[str, Any]:
    """The name and the options of a plugin, as given."""
    if isinstance(spec, Mapping) and "name" in spec:
        return dict(spec)
    if not isinstance(spec, str):
        raise GuidekitError(f"expected a plugin as NAME or NAME:key=value, not {brief(spec)}")
    name, _, rest = (part.strip() for part in spec.partition(":"))
    values = {"name": name}
    while rest := rest.lstrip(", \t"):
        found = _OPTION.match(rest)
        if not found:
            raise GuidekitError(
                f"{name}: expected key=value, not {brief(rest.partition(',')[0])}; "
                'lists go a/b/c, and a value with commas goes in quotes, as in key="a, b"'
            )
        key = found[1].strip()
        if key in values:
            raise GuidekitError(f"{name}: {brief(key)} is given twice")
        values[key] = found[2] or found[3] or found[4] or ""
        rest = rest[found.end() :]
    return values


def _same_name(first: type[Plugin], second: type[Plugin]) -> bool:
    return first._kind == second._kind and first.name.casefold() == second.name.casefold()


def _same_source(first: type[Plugin], second: type[Plugin]) -> bool:
    """Whether one file gave both, as when an installed plugin is also named by --plugin."""
    paths = [getattr(sys.modules.get(cls.__module__), "__file__", None) for cls in (first, second)]
    same_file = None not in paths and len({Path(str(path)).resolve() for path in paths}) == 1
    return same_file and first.__qualname__ == second.__qualname__


def _registered(module: Any) -> list[type[Plugin]]:
    classes = []
    for hook, (kind, base) in _LISTS.items():
        for cls in getattr(module, hook, list)():
            if not (isinstance(cls, type) and issubclass(cls, Plugin) and cls._kind == kind):
                raise GuidekitError(f"{hook}() must list subclasses of {base}")
            if cls.hook_version > HOOK_VERSION:
                raise GuidekitError(
                    f"{cls.name} was written for hook version {cls.hook_version}, and this "
                    f"guidekit has {HOOK_VERSION}; upgrade guidekit"
                )
            cls.describe()  # a field of a type that cannot be an option fails here, and not later
            classes.append(cls)
    if not classes:
        hooks = listing(f"{hook}()" for hook in _LISTS)
        raise GuidekitError(f"it registers nothing; list its classes in one of {hooks}")
    return classes


def list_plugins(name: str | None = None, *, plugins: PluginFiles = ()) -> list[dict[str, Any]]:
    """Each plugin's name, kind, origin, description and options; or those of the one named."""
    registry = Registry(plugins)
    classes = [registry.find(name, Plugin)] if name is not None else list(registry.origins)
    return [
        {
            "name": cls.name,
            "kind": kind,
            "origin": registry.origins[cls],
            "description": inspect.cleandoc(cls.__doc__ or ""),
            "processes": list(cls.processes),
            "combines": hasattr(cls, "combine"),
            "options": cls.describe(),
        }
        for kind, _ in _LISTS.values()
        for cls in classes
        if cls._kind == kind
    ]
