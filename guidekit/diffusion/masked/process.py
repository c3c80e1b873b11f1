"""The masked process: the state is (rows, length) tokens, with `MASK` where none is chosen yet."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from guidekit.diffusion.level import Level
from guidekit.diffusion.masked import MASK
from guidekit.diffusion.masked.drawing import (
    Draw,
    categorical,
    group_size,
    present_tokens,
    truncated,
)
from guidekit.diffusion.masked.objective import unmasking_loss
from guidekit.diffusion.masked.pace import opening_counts
from guidekit.diffusion.prediction import Prediction
from guidekit.diffusion.process import Places, Process
from guidekit.diffusion.randomness import Randomness

if TYPE_CHECKING:
    from guidekit.sampling.run import Run
    from guidekit.sampling.settings import Settings
    from guidekit.sampling.step import Step
    from guidekit.training.config import TrainConfig

_MOST_ELEMENTS = {"cpu": 2**23, "cuda": 2**28}  # in the x0 of one batch


@dataclass(frozen=True)
class Unmasking:
    """A move. Each tensor is (rows, length).

    `state` is the next state before any edit, `opened` marks the masks that this step opened, and
    `confidence` is the probability of the token there.
    """

    state: Tensor
    opened: Tensor
    confidence: Tensor


class Masked(Process):
    """`banned` is a (vocabulary,) mask of the tokens that are never drawn."""

    name = "masked"
    arguments = (
        "order",
        "block",
        "tokens_per_step",
        "presence_penalty",
        "context",
        "contexts",
        "top_p",
        "top_k",
        "min_length",
    )

    def __init__(self, banned: Tensor) -> None:
        self.banned = banned

    def levels(self, settings: "Settings", free: int) -> list[Level]:
        free = max(free, 1)
        steps, at_once = settings.steps, settings.tokens_per_step or 1
        if steps is None and at_once > 1:
            steps = math.ceil(free / at_once)
        counts = opening_counts(free, steps, settings.block) if steps else [1] * free
        return [Level(opened / free, 1 - opened / free) for opened in accumulate(counts, initial=0)]

    def most_texts(self, run: "Run", length: int, free: int) -> int:
        places = min(free, run.settings.block or free)
        if run.predicts_everywhere:
            places = length
        elif run.order.blind:
            levels = self.levels(run.settings, free)
            largest_step = max(after.alpha - now.alpha for now, after in pairwise(levels))
            places = min(places, 2 * round(largest_step * free))  # twice, for remasking
        elements = run.slots * max(places, 1) * len(self.banned)
        return max(1, _MOST_ELEMENTS[run.model.device.type] // elements)

    def first_state(self, step: "Step") -> Tensor:
        if step.known is None:
            return torch.full_like(step.free, MASK, dtype=torch.long)
        return step.known.where(~step.free, MASK)

    def places(self, step: "Step") -> Places:
        step.due = self._due(step)
        step.eligible = (step.x_t == MASK) & self._reached(step) & (step.due > 0)[:, None]
        candidates = self._candidates(step)
        if step.run.predicts_everywhere:
            index = torch.arange(step.length, device=step.x_t.device).expand_as(candidates)
        else:
            index = candidates.byte().argsort(dim=-1, descending=True, stable=True)
        counts = self._place_counts(step, candidates)
        index = index[:, : max(counts)]
        rows = [row for row, count in enumerate(counts) if count]
        return Places(index, candidates.gather(1, index), rows)

    def _place_counts(self, step: "Step", candidates: Tensor) -> list[int]:
        """How many predictions each row needs. Off the schedule, only the device knows that."""
        if not (step.edited or step.run.order.sets_the_pace):
            return [self._scheduled_count(step)] * len(candidates)
        if step.run.predicts_everywhere:
            return ((step.x_t == MASK).any(-1) * step.length).tolist()
        return candidates.sum(-1).tolist()

    def _scheduled_count(self, step: "Step") -> int:
        """The count of every row that has opened just the masks that were due."""
        masks, staying = _masks_at(step.level, step), _masks_at(step.next_level, step)
        if step.run.predicts_everywhere:
            return step.length if masks else 0
        if step.run.order.blind or masks == staying:
            return masks - staying
        opened = step.free_count - masks
        return min(self._block_end(step), step.free_count) - opened

    def _candidates(self, step: "Step") -> Tensor:
        """The (rows, length) masks that may open in this step."""
        if step.run.order.blind:
            return _best(step.run.order.priority(step), step.eligible, step.due)
        return step.eligible

    def _reached(self, step: "Step") -> Tensor:
        """The (rows, length) free places of the block in hand, and of the blocks before it."""
        return step.free & (step.free.cumsum(-1) <= self._block_end(step))

    def _block_end(self, step: "Step") -> int:
        """How many free places there are up to the end of the block in hand."""
        block = step.run.settings.block or step.length
        scheduled = round(step.level.alpha * step.free_count)
        return (scheduled // block + 1) * block

    def _due(self, step: "Step") -> Tensor:
        """How many masks each row must open to be at the next level. Remasking adds to that."""
        due = (step.x_t == MASK).sum(-1) - _masks_at(step.next_level, step)
        return due.clamp(min=1 if step.run.order.eager else 0)

    def move(self, step: "Step", prediction: Prediction) -> tuple[Tensor, Unmasking]:
        nothing = torch.zeros_like(step.free)
        if not step.places.shape[1]:
            return step.x_t, Unmasking(step.x_t, nothing, nothing.float())

        draw = self._draw(step, prediction)
        opened, order = step.changing, step.run.order
        if not order.blind:
            scores = order.score(step, draw).where(step.changing, -math.inf)
            opened = _best(scores, step.changing, order.count(step, scores, step.due))

        tokens = draw.tokens.where(opened, step.x_t.gather(1, step.places))
        state = step.x_t.scatter(1, step.places, tokens)
        confidence = nothing.float().scatter(1, step.places, draw.confidence * opened)
        return state, Unmasking(state, nothing.scatter(1, step.places, opened), confidence)

    def _draw(self, step: "Step", prediction: Prediction) -> Draw:
        logits, settings = self._without_banned(step, prediction), step.run.settings
        step.checks.some_token_is_left(logits)
        if settings.presence_penalty:
            present = present_tokens(step.x_t, logits.shape[-1]) & ~step.model.end_mask
            logits -= settings.presence_penalty * present[:, None]
        if step.run.temperature:
            logits /= step.run.temperature
        logits = truncated(logits, settings.top_k, settings.top_p)
        if step.run.temperature:
            tokens = categorical(logits, step.gumbel("token", 2, group_size(logits.shape[-1])))
        else:
            tokens = logits.argmax(-1)
        if step.model.ranks_after_temperature:
            return Draw(tokens, logits.log_softmax(-1).nan_to_num(-100).clamp(min=-100))
        return Draw(tokens, prediction.x0)

    def _without_banned(self, step: "Step", prediction: Prediction) -> Tensor:
        banned = self.banned
        if step.known is not None:
            allowed = step.run.allowed_tokens(step.known.gather(1, step.places))
            banned = banned if allowed is None else banned | ~allowed
        if prediction.banned is not None:
            banned = banned | prediction.banned
        if least := step.run.settings.min_length:
            banned = banned | (step.model.end_mask & (step.places < least)[..., None])
        return torch.where(banned, -math.inf, prediction.x0)

    def hold_state(self, step: "Step", state: Tensor, move: Unmasking) -> Tensor:
        """No edit changes a given token, or leaves a mask in the finished text."""
        keep = step.free & (state != MASK) if step.last else step.free
        return state.where(keep, move.state)

    def read_tokens(self, step: "Step", prediction: Prediction, state: Tensor) -> Tensor:
        """Masks are filled with the likeliest token, at the places that have a prediction."""
        likeliest = self._without_banned(step, prediction).argmax(-1)
        return state.where(state != MASK, state.scatter(1, step.places, likeliest))

    def corrupt(self, tokens: Tensor, progress: Tensor, random: Randomness) -> Tensor:
        return tokens.where(random.uniform(*tokens.shape) < progress[:, None], MASK)

    def loss(
        self, model: Any, tokens: Tensor, labels: Tensor, random: Randomness, config: "TrainConfig"
    ) -> Tensor:
        return unmasking_loss(model, tokens, labels, random, config)


def _masks_at(level: Level, step: "Step") -> int:
    """How many masks the schedule leaves in a row at this level."""
    return round(level.sigma * step.free_count)


def _best(scores: Tensor, eligible: Tensor, counts: Tensor) -> Tensor:
    """A mask of each row's `counts` eligible places with the highest scores. Ties go left."""
    lowest = torch.finfo(scores.dtype).min
    scores = scores.clamp(min=lowest).where(eligible, -math.inf)
    ranks = scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return eligible & (ranks < counts[:, None])
