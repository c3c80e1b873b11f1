"""Call one run's plugins in the user's order, and name the one that fails."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from types import CodeType
from typing import Any

import pluggy

from guidekit.plugin.base import Guidance, Plugin
from guidekit.sampling import hooks
from guidekit.support.errors import (
    GuidekitError,
    brief,
    listing,
    plugin_errors,
    reason,
)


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
        with plugin_errors(f"{self.name}, at step {step.index}" if step else self.name):
            return self.function(*(given[name] for name in self.arguments))


def as_observer(observer: Any) -> Plugin:
    """A plugin as it is, or a function as the `observe` hook of one."""
    if isinstance(observer, Plugin):
        return observer
    if isinstance(observer, type) or not callable(observer):
        raise GuidekitError(
            f"an observer is a plugin instance or a function, not {brief(observer)}"
        )
    offered = inspect.signature(hooks.observe).parameters
    parameters = inspect.signature(observer).parameters.values()
    wanted = [p.name for p in parameters if p.name in offered or p.default is p.empty]
    if unknown := [name for name in wanted if name not in offered]:
        raise GuidekitError(f"an observer takes any of {listing(offered)}, not {unknown[0]}")

    class Observer(Guidance):
        processes = ()

        def observe(self, step: Any, prediction: Any, state: Any, predictions: Any) -> None:
            given = dict(zip(offered, (step, prediction, state, predictions), strict=True))
            observer(**{name: given[name] for name in wanted})

    return Observer()


def calls_by_hook(plugins: Sequence[Plugin]) -> dict[str, list[Call]]:
    """pluggy checks the signatures. The loop makes the calls, as each edit feeds the next."""
    manager = _Manager("guidekit")
    manager.add_hookspecs(hooks)
    for place, plugin in enumerate(plugins):
        _check_spelling(plugin, list(vars(manager.hook)))
        try:
            manager.register(plugin, str(place))
        except pluggy.PluginValidationError as error:
            lines = str(error).splitlines()
            cause = f"{lines[1]}: {lines[-1]}" if len(lines) > 1 else reason(error)
            raise GuidekitError(f"{plugin.name}: {cause}") from None
        except ValueError:
            raise GuidekitError(f"{plugin.name}: one instance is given twice; make two") from None

    def as_call(hook: str, implementation: pluggy.HookImpl) -> Call:
        place = int(implementation.plugin_name)
        return Call(
            plugins[place].name, place, hook, implementation.function, implementation.argnames
        )

    calls = {
        hook: [as_call(hook, implementation) for implementation in caller.get_hookimpls()]
        for hook, caller in vars(manager.hook).items()
    }
    if len(names := [call.name for call in calls["combine"]]) > 1:
        raise GuidekitError(
            f"{listing(names[:-1])} and {names[-1]} each combine the branches, so only one of them "
            "can be given; methods with no combine hook can join it (see guidekit plugins)"
        )
    return calls


def _check_spelling(plugin: Plugin, hook_names: list[str]) -> None:
    """A method that is nearly a hook's name, and that no other method uses, would never run."""
    methods = dict(inspect.getmembers(type(plugin), inspect.isfunction))
    used = {name for method in methods.values() for name in _names_in(method.__code__)}
    unwritten = [hook for hook in hook_names if hook not in methods]
    for name in methods.keys() - used - set(hook_names):
        nearest = get_close_matches(name.lower(), unwritten, n=1, cutoff=0.8)
        if nearest and not name.startswith("_"):
            raise GuidekitError(f"{plugin.name}: {name} is no hook; the nearest is {nearest[0]}")


def _names_in(code: CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))
