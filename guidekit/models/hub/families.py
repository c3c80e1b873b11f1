"""Choose the family of a network from its config, before its weights are downloaded."""

import re
from dataclasses import dataclass
from pathlib import PurePath

from guidekit.models.hub.family import Family
from guidekit.models.hub.source import Source
from guidekit.models.storage.repository import Repository
from guidekit.plugin.registry import Registry, Spec
from guidekit.support.errors import GuidekitError, listing

_BLOCK_CAUSAL = "a block-causal model, which sees only the blocks to its left"
# Networks that would load and write nonsense, by a pattern in their name or type.
_UNSUPPORTED = {
    r"bd3-?lm|llada2(\.\d|1?_?moe)|(?<![a-z])sdar|fast.?dllm.?v2": _BLOCK_CAUSAL,
    r"diffusion.?gemma": "DiffusionGemma, which denoises random tokens and has no mask",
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
    if refusal := unsupported_by_name(source.name, *_clues(source)):
        raise refusal
    if claiming:
        family = min(claiming, key=lambda name: families[name].fallback)
        _check_that_it_sees_the_whole_text(source, family)
        return family
    kind = source.architecture or source.model_type or "network of no stated type"
    raise GuidekitError(
        f"{source.name} is a {kind}, which is no model that guidekit knows; "
        f"if it is one, name its --family: {listing(sorted(families))}"
    )


def _check_that_it_sees_the_whole_text(source: Source, family: str) -> None:
    """dllm's block-causal decoders have the configs of their bidirectional twins."""
    block_causal = source.is_block_causal()
    if block_causal:
        raise _refusal(source.name, _BLOCK_CAUSAL)
    if block_causal is None:
        raise GuidekitError(
            f"nothing in {source.name} tells whether it was trained as mdlm, which sees the whole "
            f"text, or as bd3lm, which guidekit does not run; for mdlm, add --family {family}"
        )


def _clues(source: Source) -> list[str]:
    saved_as = PurePath(str(source.config.get("_name_or_path", ""))).name
    return [source.model_type, source.architecture, saved_as, source.own_name]


def _refusal(name: str, what: str) -> GuidekitError:
    return GuidekitError(f"{name} is {what}; guidekit runs masked models that see the whole text")
