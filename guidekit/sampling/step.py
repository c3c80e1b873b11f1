"""What a plugin sees of a batch at one step."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from guidekit.diffusion.level import Level
from guidekit.diffusion.prediction import Prediction
from guidekit.sampling import noise
from guidekit.sampling.branch import Branch

if TYPE_CHECKING:
    from guidekit.sampling.batch import Batch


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
    condition: Tensor  # (rows, labels) targets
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
    store: dict[str, Any]  # the calling plugin's own. Its tensors follow the rows through `select`

    def __init__(self, batch: "Batch") -> None:
        self._batch = batch
        self.run = batch.run
        self.model = batch.run.model

    def scale(self, scale: float) -> float:
        """This step's scale, for a method that is plain conditioning at 1: 1 + (scale − 1)·f."""
        return 1 + (scale - 1) * self.weight

    def normal(self, use: str, *shape: int) -> Tensor:
        """(rows, *shape) draws, fixed by the seed, the text, the slot, the step and `use`."""
        return noise.normal(self._batch.keys, noise.key(self.index, use), shape)

    def uniform(self, use: str, *shape: int) -> Tensor:
        """As `normal`, between 0 and 1."""
        return noise.uniform(self._batch.keys, noise.key(self.index, use), shape)

    def gumbel(self, use: str, *shape: int) -> Tensor:
        """(rows, places, *shape) draws in float64, each fixed by its position in the text too."""
        return noise.gumbel(self._batch.keys, noise.key(self.index, use), self.places, shape)

    def predict(self, branch: Branch, x_t: Tensor | None = None) -> Prediction:
        """Call the denoiser now: on another state, or with gradients."""
        return self._batch.predictor.predict_now(branch, x_t)

    def tokens(self, prediction: Prediction, state: Tensor) -> Tensor:
        """The best guess of each row's (rows, length) finished text.

        On a masked model, only `run.predict_everywhere()` gives every mask a guess.
        """
        return self.model.process.read_tokens(self, prediction, state)

    def count_pass(self, network: str) -> None:
        """Add one pass of a plugin's own network, over all rows, to the cost."""
        self._batch.passes[network] += self.slots
