"""Check what plugins return, without waiting for the device."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from guidekit.diffusion.prediction import Prediction
from guidekit.sampling.dispatch import Call
from guidekit.sampling.step import Branch, Step
from guidekit.support.errors import GuidekitError, brief


class Checks:
    """Shapes are checked at once. Values are summed on the device, and read in `finish`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._sums: list[Tensor] = []
        self._faults: list[str] = []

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
            labels, rows = len((branch.model or self._step.model).labels), len(self._step.x_t)
            shape = (labels,) if branch.condition is None else getattr(branch.condition, "shape", 0)
            if shape not in ((labels,), (rows, labels)):
                raise self._wrong(call, f"conditions of shape {(labels,)} or {(rows, labels)}")
            if branch.memory not in ("guided", "own", "none"):
                raise self._wrong(call, f"a memory of guided, own or none, not {branch.memory!r}")
        return asked

    def prediction(self, call: Call, prediction: Any) -> Prediction:
        if not isinstance(prediction, Prediction):
            raise self._wrong(call, f"a Prediction (see with_x0), not {type(prediction).__name__}")
        self.state(call, prediction.x0)
        if prediction.noise_x0 is not prediction.x0:
            self.state(call, prediction.noise_x0)
        return prediction

    def state(self, call: Call, state: Any) -> Tensor:
        if _described(state) != (expected := _described(self._step.x_t)):
            raise self._wrong(call, f"{expected}, not {_described(state)}")
        self.finite(call.name, state)
        return state

    def slots(self, call: Call, slots: Any) -> Tensor:
        step = self._step
        fits = isinstance(slots, Tensor) and slots.ndim == 2 and slots.dtype == torch.long
        if not (fits and len(slots) == step.texts and 1 <= slots.shape[1] <= step.slots):
            expected = f"int64 slots of shape {(step.texts, step.slots)}"
            raise self._wrong(call, f"{expected}, not {_described(slots)}")
        valid = slots.clamp(0, step.slots - 1)
        self._note(call.name, "it chose a slot that is not there", (valid == slots).float().log())
        return valid

    def finite(self, name: str, tensor: Tensor) -> None:
        self._note(name, "it gave NaN or infinity", tensor)

    def finish(self) -> None:
        """Raise for the first value that was wrong."""
        for fault, good in zip(
            self._faults, torch.stack(self._sums).isfinite().tolist(), strict=True
        ):
            if not good:
                raise GuidekitError(fault)

    def _note(self, name: str, fault: str, tensor: Tensor) -> None:
        self._sums.append(tensor.sum())
        self._faults.append(f"{name}, at step {self._step.index}: {fault}")

    def _wrong(self, call: Call, expected: str) -> GuidekitError:
        return GuidekitError(
            f"{call.name}, at step {self._step.index}: {call.hook} must give {expected}"
        )


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)} on {value.device}"
