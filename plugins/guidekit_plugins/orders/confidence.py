"""What LLaDA's and dllm's samplers call low-confidence remasking."""

from torch import Tensor

from guidekit import Draw, Order, Step


class Confidence(Order):
    """The places whose drawn token is likeliest."""

    name = "confidence"

    def score(self, step: Step, draw: Draw) -> Tensor:
        return draw.confidence


def orders() -> list[type[Order]]:
    return [Confidence]
