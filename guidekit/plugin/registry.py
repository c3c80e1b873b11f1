"""Find plugins by entry point or in files, and build them from what users type."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from guidekit.plugin.base import HOOK_VERSION, Guidance, Metric, Plugin, Schedule
from guidekit.support.errors import GuidekitError, brief, crash, listing
from guidekit.support.files import PathLike, as_list

Spec = str | Mapping[str, Any] | Plugin
PluginFiles = PathLike | Iterable[PathLike]
P = TypeVar("P", bound=Plugin)

KINDS: dict[type[Plugin], str] = {
    Guidance: "guidance method",
    Schedule: "schedule",
    Metric: "metric",
}
_REGISTRATION_HOOKS = {"guidance_methods": Guidance, "schedules": Schedule, "metrics": Metric}
_log = logging.getLogger(__name__)


class Registry:
    """The installed plugins, and those of the given files.

    An installed plugin that is broken gets a warning. A file was asked for, so it gets an error.
    """

    def __init__(self, files: PluginFiles = ()) -> None:
        self.classes: dict[str, type[Plugin]] = {}
        self.origins: dict[str, str] = {}
        self.files = [str(path) for path in as_list(files)]
        found = [
            (point.dist.name if point.dist else "", point)
            for point in entry_points(group="guidekit")
        ]
        for package, point in sorted(found, key=lambda pair: (pair[0] != "guidekit", pair[1].name)):
            try:
                self._add(point.load, package, f"{point.name} of {package}")
            except GuidekitError as error:
                _log.warning("%s; it is left out", error)
        for path in self.files:
            self._add(lambda path=path: _import_file(Path(path)), path, path)  # type: ignore[misc]

    def _add(self, load: Callable[[], Any], origin: str, title: str) -> None:
        try:
            classes = _registered(load())
        except (Exception, SystemExit) as error:
            raise GuidekitError(f"cannot load the plugin {title}: {crash(error)}") from error
        for cls in classes:
            name = cls.name.casefold()
            if name in self.classes:
                kept = self.origins[name]
                _log.warning("two plugins are named %s: using %s's, not %s's", name, kept, origin)
            else:
                self.classes[name], self.origins[name] = cls, origin

    def of_kind(self, kind: type[P]) -> dict[str, type[P]]:
        return {name: cls for name, cls in self.classes.items() if issubclass(cls, kind)}

    def find(self, name: str, kind: type[P]) -> type[P]:
        classes, word = self.of_kind(kind), KINDS.get(kind, "plugin")
        if name.casefold() not in classes:
            raise GuidekitError(f"no {word} {brief(name)}; {word}s: {listing(sorted(classes))}")
        return classes[name.casefold()]

    def find_spec(self, spec: Spec, kind: type[P]) -> type[P]:
        return type(spec) if isinstance(spec, kind) else self.find(str(parse(spec)["name"]), kind)

    def create(self, spec: Spec, kind: type[P], **overrides: Any) -> P:
        """A plugin from `NAME:key=value,...`, from a mapping with a `name`, or from an instance."""
        if isinstance(spec, kind) and not overrides:
            return spec
        cls, values = (
            self.find_spec(spec, kind),
            spec.values() if isinstance(spec, kind) else parse(spec),
        )
        values.pop("name", None)
        try:
            return cls.create(values | overrides, cls.name)
        except GuidekitError:
            raise
        except Exception as error:
            raise GuidekitError(f"{cls.name}: {crash(error)}") from error


def parse(spec: Any) -> dict[str, Any]:
    """The name and the options of a plugin, as given."""
    if isinstance(spec, Mapping) and "name" in spec:
        return dict(spec)
    if not isinstance(spec, str):
        raise GuidekitError(f"expected a plugin as NAME or NAME:key=value, not {brief(spec)}")
    name, _, rest = (part.strip() for part in spec.partition(":"))
    values = {"name": name}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise GuidekitError(f"{name}: expected key=value, not {brief(item)}; lists go a/b/c")
        if key in values:
            raise GuidekitError(f"{name}: {brief(key)} is given twice")
        values[key] = value
    return values


def _registered(module: Any) -> list[type[Plugin]]:
    classes = []
    for hook, kind in _REGISTRATION_HOOKS.items():
        for cls in getattr(module, hook, list)():
            if not (isinstance(cls, type) and issubclass(cls, kind)):
                raise GuidekitError(f"{hook}() must list subclasses of {kind.__name__}")
            if cls.hook_version > HOOK_VERSION:
                raise GuidekitError(
                    f"{cls.name} was written for hook version {cls.hook_version}, and this "
                    f"guidekit has {HOOK_VERSION}; upgrade guidekit"
                )
            cls.describe()  # a field of a type that cannot be an option fails here, and not later
            classes.append(cls)
    if not classes:
        hooks = listing(f"{hook}()" for hook in _REGISTRATION_HOOKS)
        raise GuidekitError(f"it registers nothing; list its classes in one of {hooks}")
    return classes


def _import_file(path: Path) -> ModuleType:
    """Run the source itself: cached bytecode can miss an edit made within a second."""
    if not path.is_file() or path.suffix != ".py":
        raise GuidekitError("expected a Python file whose name ends in .py")
    module = ModuleType(f"_guidekit_file_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def list_plugins(name: str | None = None, *, plugins: PluginFiles = ()) -> list[dict[str, Any]]:
    """Each plugin's name, kind, origin, description and options; or those of the one named."""
    registry = Registry(plugins)
    classes = [registry.find(name, Plugin)] if name is not None else registry.classes.values()
    return [
        {
            "name": cls.name,
            "kind": word,
            "origin": registry.origins[cls.name.casefold()],
            "description": inspect.cleandoc(cls.__doc__ or ""),
            "combines": hasattr(cls, "combine"),
            "options": cls.describe(),
        }
        for kind, word in KINDS.items()
        for cls in classes
        if issubclass(cls, kind)
    ]
