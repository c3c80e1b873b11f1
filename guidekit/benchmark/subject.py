"""The measurements of `bench --model`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from guidekit.benchmark import adapter, continuous, losses, masked, scaling
from guidekit.benchmark.timing import Figures
from guidekit.models.continuous.model import ContinuousModel
from guidekit.models.hub.model import HubModel
from guidekit.models.loading import load_model, read_model


class Subject:
    """A stored model, loaded in the device's default precision and in each of `precisions`."""

    def __init__(
        self,
        name: str,
        family: str | None,
        trust_remote_code: bool,
        device: str,
        precisions: Sequence[str],
    ) -> None:
        self._name, self._device = name, device
        self._family, self._trusted = family, trust_remote_code
        load = partial(
            load_model, name, device=device, family=family, trust_remote_code=trust_remote_code
        )
        self._model: Any = load()
        self._others: dict[str, Any] = {each: load(precision=each) for each in precisions}

    def speed_up(self, compile: bool, cuda_graphs: bool) -> None:
        for model in (self._model, *self._others.values()):
            if compile and not model.int8:
                model.compile()
            if cuda_graphs:
                model.use_cuda_graphs()

    def sampling(self, seconds: float) -> Figures:
        model = self._model
        if isinstance(model, ContinuousModel):
            return continuous.measure(model, self._others, seconds)
        dtype = model.embeddings.dtype
        stock: Any = read_model(self._name, model.device, dtype, self._family, self._trusted)
        return masked.measure(model, stock, self._others, seconds)

    @property
    def takes_an_adapter(self) -> bool:
        """Whether it is a pretrained network as it came."""
        return type(self._model) is HubModel

    def adapter_training(self, seconds: float) -> Figures:
        return adapter.measure(self._model, seconds)

    def validation_loss(self, texts: Sequence[str] | None) -> Figures:
        texts = texts or losses.sampled_texts(self._device)
        return losses.measure(self._model, self._others, texts)

    def growth(self) -> Figures:
        flags = ["--model", self._name, "--device", self._device]
        if self._family:
            flags += ["--family", self._family]
        if self._trusted:
            flags += ["--trust-remote-code"]
        if isinstance(self._model, ContinuousModel):
            return scaling.sampling_growth(400, *flags, "--steps", "8")
        flags += ["--context", masked.CONTEXT, "--length", str(masked.LENGTH)]
        return scaling.sampling_growth(16, *flags, "--order", "confidence", "--steps", "2")
