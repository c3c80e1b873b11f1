"""What a plugin sees of a batch at one step."""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

from torch import Tensor

from guidekit.diffusion.level import Level
from guidekit.diffusion.prediction import Prediction
from guidekit.sampling import noise
from guidekit.sampling.branch import Branch

if TYPE_CHECKING:
    from guidekit.sampling.batch import Batch
    from guidekit.sampling.checks import Checks


class Step:
    """A batch of texts of one length. Row `text·slots + slot` is one candidate for one text.

    Plugins read it, and write only to `store`. `Batch` keeps it up to date.
    """

    # The same through a batch.
    process: str  # the name of the model's process
    indices: list[int]  # each text's number in the run
    texts: int
    length: int  # tokens in each text
    free_count: int  # how many of them are not given
    steps: int

    # One entry a row.
    slots: int
    target: Tensor  # (rows, labels), over `run.labels`
    condition: Tensor  # the same over the model's labels, or zeros if those are the judge's
    contexts: list[str]  # empty strings where there is none
    known: Tensor | None  # (rows, length) given tokens, negative where free
    free: Tensor  # (rows, length), True where no token is given
    x_t: Tensor  # the state
    previous: Tensor  # the last guided x0; continuous only

    # This step's.
    index: int
    progress: float
    last: bool
    level: Level
    next_level: Level
    weight: float  # f, from the schedule and the mask
    places: Tensor  # (rows, places): the position in the text of each entry of x0
    changing: Tensor  # (rows, places), True where the state may change
    eligible: Tensor  # (rows, length), the masks that an order chooses from; masked only
    due: Tensor  # (rows,), how many of them the schedule opens; masked only
    edited: bool  # whether `edit_state` has given a state in this batch
    store: dict[str, Any]  # the calling plugin's own. Its tensors follow the rows through `select`

    def __init__(self, batch: "Batch") -> None:
        self._batch = batch
        self.run = batch.run
        self.model = batch.run.model
        self._draw = 0

    @property
    def checks(self) -> "Checks":
        """For the loop's own use."""
        return self._batch.checks

    def scale(self, scale: float) -> float:
        """This step's scale, for a method that is plain conditioning at 1: 1 + (scale − 1)·f."""
        return 1 + (scale - 1) * self.weight

    def normal(self, use: str, *shape: int) -> Tensor:
        """(rows, *shape) draws, fixed by the seed, the text, the slot, the step and `use`."""
        return noise.normal(self._batch.keys, self._stream(use), shape)

    def uniform(self, use: str, *shape: int) -> Tensor:
        """As `normal`, between 0 and 1."""
        return noise.uniform(self._batch.keys, self._stream(use), shape)

    def gumbel(self, use: str, *shape: int) -> Tensor:
        """(rows, places, *shape) draws in float64, each fixed by its position in the text too."""
        return noise.gumbel(self._batch.keys, self._stream(use), self.places, shape)

    def predict(
        self, branch: Branch, x_t: Tensor | None = None, level: Level | None = None
    ) -> Prediction:
        """Call the denoiser now: on another state, at another level, or with gradients."""
        return self._batch.predictor.predict_now(branch, x_t, level)

    def redraw(self, prediction: Prediction, number: int) -> Tensor:
        """Another next state that this prediction could lead to. Number 0 is the loop's own."""
        other, process = copy(self), self.model.process
        other._draw = number
        return process.hold_state(other, *self._batch.move(other, prediction))

    def tokens(self, prediction: Prediction, state: Tensor) -> Tensor:
        """The best guess of each row's (rows, length) finished text.

        On a masked model, only `run.predict_everywhere()` gives every mask a guess.
        """
        return self.model.process.read_tokens(self, prediction, state)

    def count_pass(self, network: str, rows: Sequence[int] | None = None) -> None:
        """Add one pass of a plugin's own network to the cost: for all rows, or each of these."""
        for row in range(len(self.x_t)) if rows is None else rows:
            self._batch.passes[network][row // self.slots] += 1

    def _stream(self, use: str) -> int:
        return noise.key(self.index, f"{use}, draw {self._draw}" if self._draw else use)
