"""The interface behind which the sampling loop and the training loop see a kind of diffusion."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from guidekit.diffusion.level import Level
from guidekit.diffusion.prediction import Prediction
from guidekit.diffusion.randomness import Randomness

if TYPE_CHECKING:
    from guidekit.sampling.run import Run
    from guidekit.sampling.settings import Settings
    from guidekit.sampling.step import Step
    from guidekit.training.config import TrainConfig


@dataclass(frozen=True)
class Places:
    """Where a step needs predictions.

    `index` is (rows, places): the position in the text of each entry of x0. `changing` marks the
    entries at which the state may change in this step. `rows` lists the rows that need a pass.
    """

    index: Tensor
    changing: Tensor
    rows: list[int]

    def take(self, rows: Tensor) -> "Places":
        return Places(self.index[rows], self.changing[rows], list(range(len(rows))))


class Process(ABC):
    """A way to corrupt text, and to undo that step by step.

    `name` is what plugins list in `processes`. `arguments` are those of `sample` that only this
    process takes.
    """

    name: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]]

    # Sampling, in the order in which the loop calls.

    @abstractmethod
    def levels(self, settings: "Settings", free: int) -> list[Level]:
        """The level at the start of each step and after the last, for `free` tokens to write."""

    def most_texts(self, run: "Run", length: int, free: int) -> int | None:
        """How many texts of this length fit in a batch, if memory sets a limit."""
        return None

    @abstractmethod
    def first_state(self, step: "Step") -> Tensor:
        """The fully corrupted state."""

    @abstractmethod
    def places(self, step: "Step") -> Places:
        """Where this step needs predictions."""

    def hold_prediction(self, step: "Step", prediction: Prediction) -> Prediction:
        """The prediction, made to agree with the given tokens."""
        return prediction

    @abstractmethod
    def move(self, step: "Step", prediction: Prediction) -> tuple[Tensor, Any]:
        """The next state, and what `edit_state` is told of the move."""

    @abstractmethod
    def hold_state(self, step: "Step", state: Tensor, move: Any) -> Tensor:
        """The next state, made to agree with the given tokens."""

    @abstractmethod
    def read_tokens(self, step: "Step", prediction: Prediction, state: Tensor) -> Tensor:
        """The best guess of the (rows, length) clean tokens. After the last step it is the text."""

    # Training.

    @abstractmethod
    def corrupt(self, tokens: Tensor, progress: Tensor, random: Randomness) -> Tensor:
        """The state of (rows, length) tokens at each row's progress, from 0 (noise) to 1 (text)."""

    @abstractmethod
    def loss(
        self, model: Any, tokens: Tensor, labels: Tensor, random: Randomness, config: "TrainConfig"
    ) -> Tensor:
        """The (rows, length) training loss of a model of this process."""


def dropped_labels(labels: Tensor, share: float, random: Randomness) -> Tensor:
    """The labels, with a share of the rows set to zeros, which is how a model learns `u`."""
    return labels * (random.uniform(len(labels), 1) >= share)
