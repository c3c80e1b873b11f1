"""The options that hold for all rows of a comparison."""

from collections.abc import Mapping
from typing import Any

from guidekit.evaluation.scoring import MOST_ROWS
from guidekit.hooks.settings import Settings
from guidekit.plugin.options import option
from guidekit.support.errors import GuidekitError

JUDGES = {"judge": "labels", "score_judge": "score_labels"}
INPUT_FILES = ("targets", "contexts", "prompts", "sources")
NOT_FOR_SAMPLE = ("corpus", "sources", "tune", "by", *JUDGES, *JUDGES.values())
# Whoever gives one of a set replaces all of that set.
_ALTERNATIVES = [
    {"context", "contexts"},
    {"target", "targets"},
    {"prompt", "template", "prompts"},
    {"regex", "json_schema"},
    {"seed", "seeds"},
    {"model", "family"},
]


class Shared(Settings):
    """What all methods have in common."""

    DEFAULT_TEXTS = 128

    n: int | None = option(None, "inputs for each row", low=1, high=MOST_ROWS)
    model: str = "builtin"
    family: str | None = None
    trust_remote_code: bool = False
    order: str | None = None
    target: str | None = None
    targets: str | None = None
    contexts: str | None = None
    prompts: str | None = None
    prompt: str | None = None
    template: str | None = None
    regex: str | None = None
    json_schema: str | None = None
    device: str = "auto"
    corpus: str | None = None
    judge: str = "builtin"
    labels: str | None = None
    score_judge: str | None = None
    score_labels: str | None = None
    sources: str | None = None
    strength: float | None = None
    candidates: int | None = None
    tune: float | None = option(None, "the share of the inputs to choose on", low=0, high=1)
    by: str | None = None

    def validate(self) -> None:
        if (self.tune is None) != (self.by is None):
            raise GuidekitError("tune and by go together, as in --tune 0.25 --by accuracy")
        if self.target is not None and self.targets is not None:
            raise GuidekitError("give one target or a list of targets, not both")

    @property
    def has_context(self) -> bool:
        return bool(self.context or self.contexts)

    def sample_arguments(self) -> dict[str, Any]:
        """Those that the inputs do not bring."""
        given = {name: value for name, value in self.values().items() if value is not None}
        left_out = (*NOT_FOR_SAMPLE, *INPUT_FILES, "target")
        return {name: value for name, value in given.items() if name not in left_out}


def laid_over(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of both, with those that are its `own` on top."""
    replaced = {name for names in _ALTERNATIVES if names & own.keys() for name in names}
    kept = {name: value for name, value in shared.items() if name not in replaced - {"model"}}
    return kept | dict(own)
