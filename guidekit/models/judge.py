"""Judges: models that give a finished text its label probabilities."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from guidekit.models.adapter import AdaptedEncoder
from guidekit.models.pretrained import load_pretrained, scorer_digest, token_limit
from guidekit.models.weights import ASSETS, CONFIG, load_weights
from guidekit.models.windows import batches, even_windows
from guidekit.support.devices import autocast, pick_device, uses_bf16
from guidekit.support.errors import GuidekitError, brief, listing
from guidekit.support.files import PathLike, read_json
from guidekit.support.formats import parsing, read_header
from guidekit.support.labels import label_index, label_names, repeated_name

ADAPTER_TOKENS = 512  # the most that `train_judge` shows an adapter
_MOST_TOKENS = 8192
_BATCH_TOKENS = 2048
_TWEETEVAL_CONFIG = ["joy", "optimism", "anger", "sadness"]
_TWEETEVAL_OUTPUTS = ["anger", "joy", "optimism", "sadness"]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Classifier:
    """A network that gives logits, and what is known of it. It reads `limit` tokens at once."""

    network: nn.Module
    tokenizer: Any
    labels: list[str]
    limit: int
    multi_label: bool = False


@dataclass
class Judge:
    """Scores texts, however long."""

    name: str
    labels: list[str]
    _classifier: _Classifier
    _device: torch.device
    _bf16: bool

    @cached_property
    def digest(self) -> str:
        """Tells this judge's scores from any other's."""
        own = self._classifier
        return scorer_digest(own.network, own.tokenizer, self.labels, own.limit, own.multi_label)

    def places(self, labels: Iterable[str], where: str) -> list[int]:
        """The column of the scores for each label, matched by name."""
        where = f"{where}, scored by the judge {self.name}"
        return [label_index(name, self.labels, where) for name in labels]

    @torch.no_grad()
    def score(self, texts: Sequence[str]) -> Tensor:
        """(texts, labels) probabilities on the CPU. A long text gets the mean of its windows."""
        tokenizer = self._classifier.tokenizer
        windows = even_windows(tokenizer, texts, self._classifier.limit)
        totals, tokens = torch.zeros(len(texts), len(self.labels)), torch.zeros(len(texts), 1)
        for chosen, inputs in batches(windows, _BATCH_TOKENS, tokenizer.eos_token_id):
            rows = torch.tensor([window.text for window in chosen])
            weights = torch.tensor([[float(window.scored)] for window in chosen])
            totals.index_add_(0, rows, weights * self._probabilities(inputs))
            tokens.index_add_(0, rows, weights)
        return totals / tokens

    def _probabilities(self, inputs: dict[str, Tensor]) -> Tensor:
        on_device = {name: value.to(self._device) for name, value in inputs.items()}
        with autocast(self._device, self._bf16):
            output = self._classifier.network(**on_device)
        logits = getattr(output, "logits", output).float()
        if self._classifier.multi_label:
            logits = logsigmoid(logits)  # whose softmax is each sigmoid over their sum
        return logits.softmax(-1).cpu()


def load_judge(
    name: PathLike | Judge = "builtin",
    *,
    labels: str | Sequence[str] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Judge:
    """`builtin`, a folder from `train_judge`, or any Hugging Face sequence classifier.

    `labels` names its outputs in order, as a list or as `a,b,c`. A loaded judge is given back.
    """
    if isinstance(name, Judge):
        if labels:
            raise GuidekitError("labels cannot rename a judge that is loaded already")
        return name
    name, place = str(name), pick_device(device)
    bf16 = uses_bf16(place, precision)
    given = label_names(labels, "labels") if labels else []
    folder = ASSETS / "judge" if name == "builtin" else Path(name).expanduser()
    classifier = _load_adapter(folder) if _is_adapter(folder) else _load_classifier(name)
    classifier.network.to(place)
    return Judge(name, _output_names(name, classifier, given), classifier, place, bf16)


def _is_adapter(folder: Path) -> bool:
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else None
    return isinstance(config, dict) and "format_version" in config


def _load_adapter(folder: Path) -> _Classifier:
    header = read_header(folder / CONFIG, "judge")
    with parsing(folder):
        encoder, tokenizer = load_pretrained(header["encoder"], "AutoModel", "the judge's encoder")
        network = AdaptedEncoder(encoder, len(header["labels"]))
        network.load_adapter(load_weights(folder))
    limit = token_limit(encoder, tokenizer, ADAPTER_TOKENS)
    return _Classifier(network, tokenizer, header["labels"], limit)


def _load_classifier(name: str) -> _Classifier:
    network, tokenizer = load_pretrained(name, "AutoModelForSequenceClassification", "the judge")
    config = network.config
    if fault := _head_fault(config):
        raise GuidekitError(f"{name} cannot be the judge: {fault}")
    if config.pad_token_id is None:
        config.pad_token_id = -1  # decoders ask for one, though no batch here is padded
    labels = [str(label) for _, label in sorted(config.id2label.items())]
    limit = token_limit(network, tokenizer, _MOST_TOKENS)
    multi_label = config.problem_type == "multi_label_classification"
    return _Classifier(network, tokenizer, labels, limit, multi_label)


def _head_fault(config: Any) -> str | None:
    """Why a network whose weights fit a sequence classifier is none."""
    if any("TokenClassification" in name for name in config.architectures or []):
        return "it is a token classifier, which labels words and not texts"
    if config.problem_type == "regression":
        return "it is a regression model, whose outputs are no probabilities"
    if config.num_labels < 2:
        return "it has one output, not one for each label"
    return None


def _output_names(name: str, classifier: _Classifier, given: list[str]) -> list[str]:
    stored = classifier.labels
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
    if _is_tweeteval_emotion(classifier):
        _log.info("%s: outputs named as in TweetEval: %s", name, listing(_TWEETEVAL_OUTPUTS))
        return list(_TWEETEVAL_OUTPUTS)
    return stored


def _is_tweeteval_emotion(classifier: _Classifier) -> bool:
    """cardiffnlp/twitter-roberta-base-emotion, or a copy, with its names out of order.

    Its outputs follow TweetEval's mapping.txt. It is known by its config, and not by its name.
    """
    config = getattr(classifier.network, "config", None)
    is_roberta_base = config and (config.model_type, config.vocab_size) == ("roberta", 50265)
    return bool(is_roberta_base) and classifier.labels == _TWEETEVAL_CONFIG
