"""The parallel decoding of Fast-dLLM."""

from torch import Tensor

from guidekit import Draw, Order, Step, option


class Threshold(Order):
    """The most confident place, and all others that are confident enough. It saves passes."""

    name = "threshold"
    eager = True
    takes_steps = False
    above: float = option(0.9, "the probability from which a token opens", low=0, high=1)

    def score(self, step: Step, draw: Draw) -> Tensor:
        return draw.confidence

    def count(self, scores: Tensor, due: Tensor) -> Tensor:
        return (scores >= self.above).sum(-1)


def orders() -> list[type[Order]]:
    return [Threshold]
