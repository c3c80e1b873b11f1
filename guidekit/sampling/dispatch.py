"""Call one run's plugins in the user's order, and blame the right one for a fault."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pluggy

from guidekit.plugin.base import Plugin
from guidekit.sampling import hooks
from guidekit.support.errors import GuidekitError, crash, listing, out_of_memory, reason


class _Manager(pluggy.PluginManager):
    """A method that has a hook's name implements it, with no decorator."""

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        if name in vars(self.hook) and inspect.ismethod(getattr(plugin, name)):
            return {}
        return None


@dataclass(frozen=True)
class Call:
    """One plugin's implementation of one hook. `place` is the plugin's place in the run."""

    name: str
    place: int
    hook: str
    function: Callable[..., Any]
    arguments: tuple[str, ...]

    def __call__(self, **given: Any) -> Any:
        step = given.get("step")
        if step:
            step.store = step.stores[self.place]
        try:
            return self.function(*(given[name] for name in self.arguments))
        except Exception as error:
            if out_of_memory(error):
                raise
            where = f"{self.name}, at step {step.index}" if step else self.name
            raise GuidekitError(f"{where}: {crash(error)}") from error


def calls_by_hook(plugins: Sequence[Plugin]) -> dict[str, list[Call]]:
    """pluggy checks the signatures. The loop makes the calls, as each edit feeds the next."""
    manager = _Manager("guidekit")
    manager.add_hookspecs(hooks)
    for place, plugin in enumerate(plugins):
        try:
            manager.register(plugin, str(place))
        except pluggy.PluginValidationError as error:
            lines = str(error).splitlines()
            cause = f"{lines[1]}: {lines[-1]}" if len(lines) > 1 else reason(error)
            raise GuidekitError(f"{plugin.name}: {cause}") from None
        except ValueError:
            raise GuidekitError(f"{plugin.name}: one instance is given twice; make two") from None
    calls = {
        hook: [
            Call(plugins[int(i.plugin_name)].name, int(i.plugin_name), hook, i.function, i.argnames)
            for i in caller.get_hookimpls()
        ]
        for hook, caller in vars(manager.hook).items()
    }
    if len(names := [call.name for call in calls["combine"]]) > 1:
        raise GuidekitError(
            f"{listing(names[:-1])} and {names[-1]} each combine the branches, so only one of them "
            "can be given; methods with no combine hook can join it (see guidekit plugins)"
        )
    return calls
