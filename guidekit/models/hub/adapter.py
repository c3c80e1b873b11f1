"""A frozen pretrained network with a trained adapter, which teaches it labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from guidekit.models.codec import Context
from guidekit.models.defaults import read_defaults
from guidekit.models.hub.families import open_network
from guidekit.models.hub.model import HubModel
from guidekit.models.hub.votes import LabelVotes
from guidekit.models.layers.lora import add_lora, merge_lora, trained_weights
from guidekit.models.masked.denoiser import TRAINED_DEFAULTS
from guidekit.models.statistics import UnitStatistics, read_statistics, stored_statistics
from guidekit.models.storage.folder import read_labels, save_folder
from guidekit.models.storage.repository import Repository, open_repository
from guidekit.models.storage.weights import CONFIG, WEIGHTS, check_shapes, digest_of, load_weights
from guidekit.plugin.options import Options, option
from guidekit.plugin.registry import Registry
from guidekit.support.devices import send
from guidekit.support.errors import GuidekitError
from guidekit.support.formats import check_header, parsing

# The label's weights count this many times, which is as if they had that much more learning rate.
_LABEL_GAIN = 5.0


class AdapterShape(Options):
    rank: int = option(16, "of the adapter on each linear layer", low=1, high=256)
    votes: bool = option(True, "fit each token's votes for the labels, and add them to the logits")


class LabelInput(nn.Module):
    """Brings a label in twice: added to every token's embedding, and as a token of its own.

    With no label nothing is added, and that token is a learned blank.
    """

    def __init__(self, labels: int, width: int, slot: int) -> None:
        super().__init__()
        self.slot = slot
        self.shifts = nn.Parameter(torch.zeros(labels, width))
        self.tokens = nn.Parameter(torch.zeros(labels, width))
        self.blank = nn.Parameter(torch.zeros(width))

    def forward(self, embeddings: Tensor, condition: Tensor) -> Tensor:
        centred = condition - condition.mean(-1, keepdim=True)
        shift = _LABEL_GAIN * centred @ self.shifts
        has_label = condition.sum(-1, keepdim=True)
        token = _LABEL_GAIN * (condition @ self.tokens + (1 - has_label) * self.blank)
        is_slot = torch.arange(embeddings.shape[1], device=embeddings.device) == self.slot
        mixed = torch.where(is_slot[:, None], token[:, None], embeddings + shift[:, None])
        return mixed.to(embeddings.dtype)


@dataclass(frozen=True)
class StoredAdapter:
    """What an adapter's folder holds: only what was trained, and the name of its base."""

    name: str
    folder: Path
    base: dict[str, str]
    shape: AdapterShape
    labels: list[str]
    statistics: dict[str, UnitStatistics]
    defaults: dict[str, dict[str, Any]]
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, repository: Repository) -> Self:
        folder = repository.require(WEIGHTS)
        header = check_header(repository.config, AdapterModel.kind, folder / CONFIG)
        with parsing(folder / CONFIG):
            base = {key: str(header["base"][key]) for key in ("name", "revision", "family")}
            architecture = {"votes": False, **header["architecture"]}
            shape = AdapterShape.create(architecture, str(folder / CONFIG))
            labels = read_labels(header)
            statistics = read_statistics(header["statistics"], labels, header["max_length"])
            defaults = read_defaults(header.get("defaults", {}), str(folder / CONFIG))
        weights = load_weights(folder)
        return cls(repository.name, folder, base, shape, labels, statistics, defaults, weights)


class AdapterModel(HubModel):
    """`load` gives the base alone, with a place for the label. `attach` adds the adapter."""

    kind = "adapter"
    label_slots = 1
    shape: AdapterShape
    base_record: dict[str, Any]
    tuned_defaults: Mapping[str, dict[str, Any]] = {}

    def restore(self, stored: StoredAdapter) -> None:
        """Fold a trained adapter into the base, for sampling."""
        self.attach(stored.shape, stored.labels, stored.statistics)
        check_shapes(self.own_weights(), stored.weights, stored.folder)
        self.network.load_state_dict(stored.weights, strict=False)
        merge_lora(self.network.base)
        self.name, self.tuned_defaults = stored.name, stored.defaults
        self.digest = digest_of(stored.weights, stored.base["revision"])

    def attach(
        self, shape: AdapterShape, labels: list[str], statistics: Mapping[str, UnitStatistics]
    ) -> None:
        """Freeze the base, and add an adapter that has learned nothing yet."""
        repository = self.origin.source.repository
        self.base_record = {
            "name": repository.hub_id or str(repository.folder.resolve()),
            "revision": self.digest,
            "family": self.family,
        }
        self.family = None  # the folder names it, so a sample need not
        self.shape, self.labels, self.statistics = shape, labels, statistics

        in_blocks = set(self.network.blocks.modules())
        layers = [
            name
            for name, module in self.network.base.named_modules()
            if isinstance(module, nn.Linear) and module in in_blocks
        ]
        add_lora(self.network.base, layers, shape.rank)

        table = self.embeddings
        label_input = LabelInput(len(labels), table.shape[1], self.codec.slot).to(table.device)
        # A label's token starts as the word for it, so the network knows something of it at once.
        for place, label in enumerate(labels):
            word = self.tokenizer.encode(" " + label).ids or [self.codec.mask_id]
            label_input.tokens.data[place] = table[word].float().mean(0) / _LABEL_GAIN
        label_input.blank.data[:] = table.mean(0, dtype=torch.float32) / _LABEL_GAIN
        self.network.label_input = label_input
        if shape.votes:
            self.network.label_votes = LabelVotes(len(labels), self.x0_size).to(table.device)

    def fitted_weights(self) -> dict[str, Tensor]:
        """The adapter's tensors that get no gradient, by name."""
        votes = self.network.label_votes
        return dict(votes.named_buffers("label_votes")) if votes else {}

    def own_weights(self) -> dict[str, Tensor]:
        """All that the adapter adds to its base."""
        return {**trained_weights(self.network), **self.fitted_weights()}

    def logits(
        self,
        state: Tensor,
        condition: Tensor,
        rows: Tensor,
        places: Tensor,
        contexts: Sequence[Context] | None = None,
        skip_layers: tuple[int, ...] = (),
        lengths: Sequence[int] | None = None,
    ) -> Tensor:
        logits = super().logits(state, condition, rows, places, contexts, skip_layers, lengths)
        if self.network.label_votes is None:
            return logits
        sizes = send(list(lengths or [state.shape[1]] * len(state)), state.device)
        with torch.autocast(state.device.type, enabled=False):
            votes = self.network.label_votes(state, condition.float(), sizes)[rows]
        # Under guidance, votes in the last place would put a telling word where the full stop goes.
        is_last = places == sizes[rows] - 1
        return logits + votes.masked_fill(is_last[:, None], 0)

    def defaults(self, unit: str | None) -> dict[str, Any]:
        return TRAINED_DEFAULTS | self.tuned_defaults.get(str(unit), {})

    def save(self, folder: Path, card: str) -> None:
        header = {
            "base": self.base_record,
            "labels": self.labels,
            "architecture": self.shape.values(),
            "max_length": self.max_length,
            "statistics": stored_statistics(self.statistics),
        }
        if self.tuned_defaults:
            header["defaults"] = self.tuned_defaults
        save_folder(folder, self.kind, header, self.own_weights(), card)


def load_base(
    record: Mapping[str, str],
    owner: str,
    device: torch.device,
    dtype: torch.dtype,
    trust_remote_code: bool,
    registry: Registry,
) -> AdapterModel:
    """The base that an adapter names: a folder by its full path, or a commit on the hub."""
    name, revision = record["name"], record["revision"]
    try:
        repository = open_repository(
            name if Path(name).is_absolute() else f"{name}@{revision}", "model"
        )
        origin = open_network(repository, record["family"], trust_remote_code, registry)
        base = AdapterModel.load(origin, device, dtype)
    except GuidekitError as error:
        raise GuidekitError(f"{owner} needs its base network: {error}") from None
    if base.digest != revision:
        raise GuidekitError(f"{owner} was trained on other weights than {name} holds now")
    return base
