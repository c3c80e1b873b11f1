"""A sequence classifier as a judge, with a label for each of its outputs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from guidekit.models.judges.base import Judge
from guidekit.models.judges.network import JudgeNetwork
from guidekit.models.scorers.windows import even_windows
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.support.labels import repeated_name

_TWEETEVAL_CONFIG = ["joy", "optimism", "anger", "sadness"]
_TWEETEVAL_OUTPUTS = ["anger", "joy", "optimism", "sadness"]
_log = logging.getLogger(__name__)


@dataclass
class ClassifierJudge(Judge):
    name: str
    labels: list[str]
    network: JudgeNetwork

    def __post_init__(self) -> None:
        self.kind = "multi-label" if self.network.multi_label else "single-label"
        self.exhaustive = not self.network.multi_label

    @cached_property
    def digest(self) -> str:
        return self.network.digest(self.labels)

    @cached_property
    def source(self) -> str:
        return self.network.digest([])

    def score(self, texts: Sequence[str]) -> Tensor:
        windows = even_windows(self.network.tokenizer, texts, self.network.limit)
        return self.network.probabilities(windows, len(texts))


def output_names(name: str, network: JudgeNetwork, given: list[str]) -> list[str]:
    """The names that were given, or else the network's own."""
    stored = network.labels
    if given and len(given) != len(stored):
        raise GuidekitError(
            f"--labels has {len(given)} names, and the judge {name} has {len(stored)} outputs: "
            f"{listing(stored)}"
        )
    if given:
        return given
    if twice := repeated_name(stored):
        raise GuidekitError(
            f"{name} cannot be the judge: two of its outputs are named {brief(twice)}; "
            "name them all with --labels"
        )
    if _is_tweeteval_emotion(network):
        _log.info("%s: outputs named as in TweetEval: %s", name, listing(_TWEETEVAL_OUTPUTS))
        return list(_TWEETEVAL_OUTPUTS)
    return stored


def _is_tweeteval_emotion(network: JudgeNetwork) -> bool:
    """cardiffnlp/twitter-roberta-base-emotion, or a copy, with its names out of order.

    Its outputs follow TweetEval's mapping.txt. It is known by its config, and not by its name.
    """
    config = getattr(network.module, "config", None)
    is_roberta_base = config and (config.model_type, config.vocab_size) == ("roberta", 50265)
    return bool(is_roberta_base) and network.labels == _TWEETEVAL_CONFIG
