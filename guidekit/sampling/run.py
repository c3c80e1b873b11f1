"""One run of the sampler: a model, settings, and the plugins that were chosen."""

from collections.abc import Callable, Sequence

import numpy as np

from guidekit.diffusion.continuous.update import UpdateRule, ddim
from guidekit.models.folder import load_model
from guidekit.models.model import Model
from guidekit.models.transformer import compile_blocks
from guidekit.plugin.base import Plugin
from guidekit.sampling.dispatch import calls_by_hook
from guidekit.sampling.settings import TEMPERATURES, Settings
from guidekit.support.devices import uses_bf16
from guidekit.support.errors import GuidekitError, listing
from guidekit.support.files import PathLike

Layout = Callable[[np.random.Generator], list[int]]


class Run:
    """What the `start` hook sees: `model`, `settings`, and the requests below."""

    def __init__(
        self, model: Model, settings: Settings, plugins: Sequence[Plugin], update: UpdateRule = ddim
    ) -> None:
        self.model, self.settings, self.plugins, self.update = model, settings, plugins, update
        self.unit = settings.unit or model.unit
        if self.unit not in model.statistics:
            units = listing(model.statistics)
            raise GuidekitError(f"the model was trained on no {self.unit}; its units: {units}")
        if (settings.length or 0) > model.max_length:
            raise GuidekitError(f"length is over the model's limit of {model.max_length} tokens")
        self.temperature = settings.temperature or TEMPERATURES[self.unit]
        self.levels = model.levels(settings.steps)
        self.bf16 = uses_bf16(model.device, settings.precision)
        if settings.compile:
            compile_blocks(model.network)
        self.slots, self.withholding = 1, False
        self.layout: Layout | None = None
        self.calls = calls_by_hook(plugins)
        for start in self.calls["start"]:
            start(run=self)

    def ask_for_rows(self, slots: int) -> None:
        """Sample at least this many rows for each text, for `select` to choose among."""
        self.slots = max(self.slots, slots)

    def withhold_label(self) -> None:
        """Unless a plugin of this run combines, never give the denoiser the label."""
        self.withholding = True

    def give_tokens(self, layout: Layout) -> None:
        """`layout(rng)` lists a text's tokens, with a negative number for each that is free."""
        if self.layout:
            raise GuidekitError("another plugin gives tokens already")
        self.layout = layout

    def draw_length(self, rng: np.random.Generator, least: int = 1) -> int:
        """The length that was asked for, or that of a real text of at least `least` tokens."""
        if self.settings.length:
            return self.settings.length
        counts = np.array(self.model.statistics[self.unit].lengths[least:])
        if not counts.any():
            return min(least, self.model.max_length)
        return least + int(rng.choice(len(counts), p=counts / counts.sum()))

    def load_partner(self, name: PathLike) -> Model:
        """Another model that can read this one's state."""
        partner = load_model(name, device=str(self.model.device))
        if partner.fingerprint != self.model.fingerprint:
            raise GuidekitError(
                f"{name} has other embeddings than {self.model.name}; "
                "train it with --init and --freeze-embeddings"
            )
        return partner
