"""Check what plugins return, without waiting for the device."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from guidekit.diffusion.masked import MASK
from guidekit.diffusion.prediction import Prediction
from guidekit.sampling.branch import Branch
from guidekit.sampling.dispatch import Call
from guidekit.sampling.step import Step
from guidekit.support.errors import GuidekitError, NonFiniteError, brief


class Checks:
    """Shapes are checked at once. Values are checked on the device, and read in `finish`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._verdicts: list[Tensor] = []
        self._errors: list[GuidekitError] = []

    def weight(self, call: Call, factor: Any) -> float:
        if factor is None:
            return 1.0
        if not isinstance(factor, numbers.Real) or not math.isfinite(factor):
            raise self._wrong(call, f"a finite number, not {brief(factor)}")
        return float(factor)

    def branches(self, call: Call, asked: Any) -> dict[str, Branch]:
        asked = asked or {}
        if not isinstance(asked, dict) or not all(isinstance(b, Branch) for b in asked.values()):
            raise self._wrong(call, "a dict of names and Branch objects")
        for branch in asked.values():
            self._branch(call, branch)
        return asked

    def _branch(self, call: Call, branch: Branch) -> None:
        model, x_t = branch.model or self._step.model, self._step.x_t
        shapes = (len(model.labels),), (len(x_t), len(model.labels))
        if branch.condition is not None and getattr(branch.condition, "shape", 0) not in shapes:
            raise self._wrong(call, f"conditions of shape {shapes[0]} or {shapes[1]}")
        if branch.memory not in ("guided", "own", "none"):
            raise self._wrong(call, f"a memory of guided, own or none, not {branch.memory!r}")
        if isinstance(branch.context, str):
            if "context" not in model.process.arguments:
                raise self._wrong(call, f"no context on a {model.process.name} model")
            model.check_room(branch.context, self._step.length)
        if branch.state is not None and described(branch.state) != described(x_t):
            raise self._wrong(call, f"a state of {described(x_t)}, not {described(branch.state)}")

    def prediction(self, call: Call, prediction: Any) -> Prediction:
        if not isinstance(prediction, Prediction):
            raise self._wrong(call, f"a Prediction (see with_x0), not {type(prediction).__name__}")
        self._x0(call, prediction.x0)
        if prediction.noise_x0 is not prediction.x0:
            self._x0(call, prediction.noise_x0)
        return prediction

    def _x0(self, call: Call, x0: Any) -> None:
        step = self._step
        expected = f"float32 {(*step.places.shape, step.model.x0_size)} on {step.x_t.device}"
        if described(x0) != expected:
            raise self._wrong(call, f"{expected}, not {described(x0)}")
        self.finite(call.name, x0)

    def state(self, call: Call, state: Any) -> Tensor:
        expected = described(self._step.x_t)
        if described(state) != expected:
            raise self._wrong(call, f"{expected}, not {described(state)}")
        if state.is_floating_point():
            self.finite(call.name, state)
            return state
        return self._within(call, state, MASK, self._step.model.x0_size - 1, "a token")

    def slots(self, call: Call, slots: Any) -> Tensor:
        step = self._step
        fits = isinstance(slots, Tensor) and slots.ndim == 2 and slots.dtype == torch.long
        if not (fits and len(slots) == step.texts and 1 <= slots.shape[1] <= step.slots):
            expected = f"int64 slots of shape {(step.texts, step.slots)}"
            raise self._wrong(call, f"{expected}, not {described(slots)}")
        return self._within(call, slots, 0, step.slots - 1, "a slot")

    def finite(self, name: str, tensor: Tensor) -> None:
        self._verdicts.append(tensor.sum().isfinite())
        self._errors.append(NonFiniteError(f"{self._location(name)}: it gave NaN or infinity"))

    def not_nan(self, name: str, tensor: Tensor) -> None:
        self._verdicts.append(~tensor.isnan().any())
        self._errors.append(NonFiniteError(f"{self._location(name)}: it gave NaN"))

    def some_token_is_left(self, logits: Tensor) -> None:
        nothing_left = logits.amax(-1).isneginf() & self._step.changing
        self._verdicts.append(~nothing_left.any())
        self._errors.append(GuidekitError(f"at step {self._step.index}, every token is banned"))

    def finish(self) -> None:
        """Raise for the first value that was wrong."""
        verdicts = torch.stack(self._verdicts).tolist() if self._verdicts else []
        for error, good in zip(self._errors, verdicts, strict=True):
            if not good:
                raise error

    def _within(self, call: Call, indices: Tensor, low: int, high: int, what: str) -> Tensor:
        """The indices, made safe to use until `finish` reports any that were not."""
        valid = indices.clamp(low, high)
        self._verdicts.append((valid == indices).all())
        self._errors.append(
            GuidekitError(f"{self._location(call.name)}: it chose {what} that is not there")
        )
        return valid

    def _location(self, name: str) -> str:
        return f"{name}, at step {self._step.index}"

    def _wrong(self, call: Call, expected: str) -> GuidekitError:
        return GuidekitError(f"{self._location(call.name)}: {call.hook} must give {expected}")


def described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)} on {value.device}"
