"""A trained model, as the sampler and plugins see it."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from guidekit.diffusion.continuous.update import Level
from guidekit.diffusion.prediction import Prediction, closeness
from guidekit.models.denoiser import Denoiser
from guidekit.models.statistics import UnitStatistics
from guidekit.models.weights import digest_of
from guidekit.support.devices import autocast
from guidekit.support.labels import as_vector, parse_target

_CPU_TOKENS = 768  # a pass of this size keeps its vocabulary-sized tensors in the cache


class Model:
    """`labels` names the entries of a condition. `embeddings` is (vocabulary, dimensions)."""

    def __init__(
        self,
        name: str,
        network: Denoiser,
        tokenizer: Tokenizer,
        labels: list[str],
        statistics: Mapping[str, UnitStatistics],
        self_conditioned: bool,
    ) -> None:
        self.name, self.labels, self.tokenizer = name, labels, tokenizer
        self.statistics, self.self_conditioned = statistics, self_conditioned
        self.network = network.eval().requires_grad_(False)
        self.embeddings = network.embeddings().detach()
        self.device, self.max_length = self.embeddings.device, network.max_length
        self.has_logits, self.layers = network.has_logits, network.shape.layers
        self.unit = max(statistics, key=lambda unit: sum(statistics[unit].lengths))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for models that share one embedding table and one noise schedule."""
        table = self.network.table.half().cpu().numpy().tobytes()
        return hashlib.sha256(table + self.network.shape.noise.encode()).hexdigest()

    @cached_property
    def digest(self) -> str:
        return digest_of(self.network)

    def levels(self, steps: int) -> list[Level]:
        """The noise level at which each step starts, and the one at which the last ends."""
        ratios = self.network.ratio(torch.arange(steps + 1, dtype=torch.float64) / steps)
        return [Level.at(ratio) for ratio in ratios.tolist()]

    def clear_targets(self, label: str, unit: str | None = None) -> list[list[float]]:
        """What a bare label stands for: the clearest quarter of the real texts with it on top.

        That is cut to 1 in 16 of all texts, since a common label is also on top of neutral ones.
        A judge never gives a one-hot vector, so a model trained on its scores has not seen one.
        """
        for about in (self.statistics[unit or self.unit], *self.statistics.values()):
            if targets := about.targets.get(label):
                most = sum(about.counts.values()) / 16
                share = most / max(about.counts.get(label, 0), 4 * most)
                clearest = targets[int(len(targets) * (1 - share)) :]
                return [as_vector(target, self.labels, self.name) for target in clearest]
        return [as_vector({label: 1}, self.labels, self.name)]

    def condition(self, target: str | Mapping[str, float]) -> Tensor:
        """The (labels,) vector of `joy`, of `joy=0.7/sadness=0.3`, or of weights by name."""
        parsed = parse_target(target, self.labels, "the target")
        vectors = self.clear_targets(parsed) if isinstance(parsed, str) else [parsed]
        return torch.tensor(vectors, device=self.device).mean(0)

    def encode(self, text: str, *, after_space: bool = True) -> list[int]:
        """The tokens of a text. The start of a whole text counts as after a space."""
        pieces = ByteLevel(add_prefix_space=after_space).pre_tokenize_str(text)
        return [token.id for piece, _ in pieces for token in self.tokenizer.model.tokenize(piece)]

    def decode(self, tokens: Tensor) -> list[str]:
        """The text of each row of (rows, length) tokens."""
        return [text.strip() for text in self.tokenizer.decode_batch(tokens.tolist())]

    def nearest(self, x: Tensor) -> Tensor:
        """The (rows, length) tokens whose embeddings are nearest to x."""
        return torch.cat(
            [closeness(x[part], self.embeddings).argmax(-1) for part in self._parts(x)]
        )

    def predict(
        self,
        x_t: Tensor,
        level: Level,
        conditions: Tensor,
        *,
        previous: Tensor | None = None,
        known: Tensor | None = None,
        skip_layers: Sequence[int] = (),
        temperature: float = 1.0,
        bf16: bool = False,
    ) -> list[Prediction]:
        """One pass for all branches. `conditions` and `previous` begin with (branches, rows)."""
        network, ratio = self.network, x_t.new_full((len(x_t),), level.ratio)
        previous = previous if self.self_conditioned else None
        hidden, clean, branches = [], [], (len(conditions), -1)
        with autocast(self.device, bf16):
            for part in self._parts(x_t, len(conditions)):
                features = network(
                    x_t[part],
                    ratio[part],
                    conditions[:, part].flatten(0, 1),
                    None if previous is None else previous[:, part].flatten(0, 1),
                    None if known is None else known[part],
                    tuple(skip_layers),
                )
                x0 = network.x0(features, x_t[part], ratio[part], temperature)
                hidden.append(features.unflatten(0, branches))
                clean.append(x0.unflatten(0, branches))

        def logits(branch: int) -> Tensor:
            with autocast(self.device, bf16):
                features = torch.cat([part[branch] for part in hidden])
                return network.logits(features, x_t, ratio, temperature)

        return [
            Prediction(x0, self.embeddings, partial(logits, branch) if self.has_logits else None)
            for branch, x0 in enumerate(torch.cat(clean, 1))
        ]

    def _parts(self, x: Tensor, branches: int = 1) -> list[slice]:
        rows, length = x.shape[:2]
        count = -(-branches * rows * length // _CPU_TOKENS) if self.device.type == "cpu" else 1
        size = -(-rows // count)
        return [slice(start, start + size) for start in range(0, rows, size)]
