"""The interface behind which the sampler and plugins see a trained model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from guidekit.diffusion.level import Level
from guidekit.diffusion.prediction import Prediction
from guidekit.diffusion.process import Places, Process
from guidekit.models.codec import Codec, Frame
from guidekit.models.statistics import UnitStatistics, clear_targets
from guidekit.models.transformer import blocks_of
from guidekit.models.weights import digest_of
from guidekit.support.errors import GuidekitError
from guidekit.support.graphs import Graphed
from guidekit.support.labels import parse_target


class Context(NamedTuple):
    """The text before a row's own. A hidden one is replaced by as many masks."""

    text: str = ""
    hidden: bool = False


@dataclass(frozen=True)
class Query:
    """One pass of a network: several branches at one state.

    `conditions` is (branches, rows, labels), with zeros for no label. `contexts` has a list of
    rows for each branch, and `previous` each branch's self-conditioning, or None for none.
    """

    state: Tensor
    level: Level
    places: Places
    conditions: Tensor
    contexts: Sequence[Sequence[Context]]
    previous: Sequence[Tensor | None]
    known: Tensor | None = None
    skip_layers: tuple[int, ...] = ()
    temperature: float = 1.0
    bf16: bool = False


class Model(ABC):
    """A network with its process, its tokens and its conditions.

    `labels` names the entries of a condition, and is empty for a model that has none.
    `statistics` describes the training texts of each unit, if they are known. `max_length` is the
    most tokens in a text with its context, and `x0_size` is the size of x0's last dimension.
    """

    process: Process
    max_length: int
    layers: int
    x0_size: int
    has_logits = True
    self_conditioned = False
    default_length = 16  # for a model with no statistics
    ranks_after_temperature = False  # whether orders see the probabilities that were drawn from
    int8 = False  # whether it was loaded so
    family: str | None = None  # of a Hugging Face network with no adapter

    _pass: Callable[..., tuple[Tensor, ...]]  # the call of the network that a CUDA graph replays
    _most_graphs = 8  # a batch needs a few, and each holds its inputs and outputs
    _graphed: Graphed | None = None

    def __init__(
        self,
        name: str,
        network: nn.Module,
        codec: Codec,
        labels: list[str],
        statistics: Mapping[str, UnitStatistics],
    ) -> None:
        self.name = name
        self.network = network
        self.codec = codec
        self.labels = labels
        self.statistics = statistics

    @abstractmethod
    def predict(self, query: Query) -> list[Prediction]:
        """A prediction for each branch."""

    @abstractmethod
    def defaults(self, unit: str | None) -> dict[str, Any]:
        """The arguments of `sample` that suit this model, and any tables for `method_options`."""

    @property
    @abstractmethod
    def embeddings(self) -> Tensor:
        """The (vocabulary, dimensions) table of token embeddings."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for models that one noisy classifier can serve."""

    @abstractmethod
    def check_partner(self, partner: "Model") -> None:
        """Raise unless a model of the same process can read this one's state."""

    @abstractmethod
    def save(self, folder: Path, card: str) -> None:
        """Write a model folder."""

    @abstractmethod
    def compile(self) -> None:
        """Compile the network's blocks."""

    def heavy_parts(self) -> list[nn.Module]:
        """The modules whose linear layers do most of the work, and so are worth int8."""
        return [*blocks_of(self.network)]

    def use_cuda_graphs(self) -> None:
        """From now on, replay each pass that needs no gradients."""
        self._graphed = self._graphed or Graphed(self._pass, self.device, self._most_graphs)

    @cached_property
    def digest(self) -> str:
        """Tells these weights from any others."""
        return digest_of(self.network)

    @property
    def files_digest(self) -> str | None:
        """Tells apart the files beside the weights that shape its texts, where `digest` cannot."""
        return None

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens at which a text stops, padding among them."""
        return self.codec.end_tokens

    @cached_property
    def end_mask(self) -> Tensor:
        """The same as a (vocabulary,) mask."""
        ends = torch.tensor(sorted(self.end_tokens), dtype=torch.long)
        return torch.isin(torch.arange(self.x0_size), ends).to(self.device)

    @cached_property
    def frame(self) -> Callable[[str], Frame]:
        """The codec's `frame` with a memory, since each step asks for the same contexts."""
        return lru_cache(maxsize=4096)(self.codec.frame)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def tokenizer(self) -> Tokenizer:
        return self.codec.tokenizer

    @property
    def unit(self) -> str | None:
        """The unit that it has seen most of."""
        counts = {unit: sum(about.lengths) for unit, about in self.statistics.items()}
        return max(counts, key=counts.__getitem__, default=None)

    def encode(self, text: str, *, after_space: bool = True) -> list[int]:
        """The tokens of a piece of text, by default as it is spelt after a space."""
        return self.codec.encode(text, after_space)

    def decode(self, tokens: Tensor) -> list[str]:
        """The text of each row of (rows, length) tokens, with a placeholder for each mask."""
        return self.codec.decode_states(tokens.tolist())

    def nearest(self, x: Tensor) -> Tensor:
        """The (rows, length) tokens whose embeddings are nearest to x."""
        raise GuidekitError("nearest is for the continuous process; use step.tokens")

    def room_beside(self, context: str) -> int:
        """The most tokens that a text may have beside this context, which may be empty."""
        return self.max_length - (self.frame(context).size - self.frame("").size)

    def check_room(self, context: str, length: int) -> None:
        """Raise unless a text of this length fits beside this context."""
        room = self.room_beside(context)
        if length > room:
            needed = self.max_length - room
            raise GuidekitError(
                f"the context is too long: it takes {needed:,} tokens and the text {length:,}, "
                f"and the limit of {self.name} is {self.max_length:,} in all"
            )

    def parse_target(self, target: Any, where: str) -> str | list[float]:
        """The label of a bare name, or a vector of weights."""
        if not self.labels:
            raise GuidekitError(
                f"{where}: {self.name} has no labels; steer it with --context, "
                "or teach it labels with guidekit train --init"
            )
        return parse_target(target, self.labels, where)

    def condition(self, target: str | Mapping[str, float]) -> Tensor:
        """The (labels,) vector of `joy`, of `joy=0.7/sadness=0.3`, or of weights by name."""
        parsed = self.parse_target(target, "the target")
        vectors = [parsed]
        if isinstance(parsed, str):
            vectors = [*clear_targets(self.statistics, self.labels, parsed, self.unit)]
        return torch.tensor(vectors, device=self.device).mean(0)
