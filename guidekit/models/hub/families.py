"""Choose the family of a network from its config, before its weights are downloaded."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from guidekit.models.hub.family import Family
from guidekit.models.hub.source import Source
from guidekit.models.storage.repository import Repository
from guidekit.plugin.registry import Registry, Spec
from guidekit.support.errors import GuidekitError, listing

_BLOCK_CAUSAL_NAMES = re.compile(r"bd3-?lm|llada2\.\d|(?<![a-z])sdar|fast.?dllm.?v2")
# Networks that would load and write nonsense, by a pattern in their name or type.
_UNSUPPORTED = {
    r"bd3lm-(owt|lm1b)|type=bd3lm": "kuleshov-group's BD3LM, which has a network of its own",
}


@dataclass(frozen=True)
class NetworkSource:
    """A network's files, with the family that runs them."""

    source: Source
    family: Family


def open_network(
    repository: Repository, family: Spec | None, trust_remote_code: bool, registry: Registry
) -> NetworkSource:
    """With the family that was asked for, or else the one that claims the network."""
    source = Source(repository, trust_remote_code, family_is_given=family is not None)
    if family is None:
        family = _claiming_family(source, registry)
    return NetworkSource(source, registry.create(family, Family))


def unsupported_by_name(name: str, *clues: str) -> GuidekitError | None:
    """The refusal of a network that guidekit would run wrongly, if its name or a clue shows it."""
    words = " ".join([PurePath(name).name, *clues]).lower()
    for pattern, what in _UNSUPPORTED.items():
        if re.search(pattern, words):
            return _refusal(name, what)
    return None


def _claiming_family(source: Source, registry: Registry) -> str:
    families = registry.of_kind(Family)
    claiming = [name for name, family in families.items() if family.claims(source)]
    # A family that someone wrote for this network knows better than guidekit's refusals.
    for name in claiming:
        if registry.origins[families[name]] != "guidekit":
            return name
    family = min(claiming, key=lambda name: families[name].fallback, default=None)
    if family and families[family].attention == "block-causal":
        return family
    if refusal := unsupported_by_name(source.name, *_clues(source)):
        raise refusal
    if family:
        _check_that_it_is_not_block_causal(source, family)
        return family
    kind = source.architecture or source.model_type or "network of no stated type"
    raise GuidekitError(
        f"{source.name} is a {kind}, which is no model that guidekit knows; "
        f"if it is one, name its --family: {listing(sorted(families))}"
    )


def _check_that_it_is_not_block_causal(source: Source, family: str) -> None:
    """Such a network can have the config of its bidirectional twin, or of the causal original."""
    if source.is_block_causal() is None:
        raise GuidekitError(
            f"nothing in {source.name} tells whether it was trained as mdlm or as bd3lm; "
            f"for mdlm, add --family {family}, and for bd3lm, --family bd3lm"
        )
    if _BLOCK_CAUSAL_NAMES.search(" ".join(_clues(source)).lower()):
        raise GuidekitError(
            f"{source.name} is named as a block-causal model, but its files are those of the "
            f"family {family}; name its --family"
        )


def _clues(source: Source) -> list[str]:
    saved_as = PurePath(str(source.config.get("_name_or_path", ""))).name
    return [f"type={source.model_type}", source.architecture, saved_as, source.own_name]


def _refusal(name: str, what: str) -> GuidekitError:
    return GuidekitError(f"{name} is {what}; guidekit does not run it")
