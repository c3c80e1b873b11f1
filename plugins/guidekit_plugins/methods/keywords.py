"""The lexical guidance of Gulrajani and Hashimoto, 2305.18619."""

import torch
from torch import Tensor

from guidekit import Branch, Guidance, GuidekitError, Move, Run, Step, option


class Keywords(Guidance):
    """Follow the gradient of the log-probability that words appear in the text, or do not."""

    name = "keywords"
    example = "words=dog,avoid=the"
    words: tuple[str, ...] = option((), "words that should appear")
    avoid: tuple[str, ...] = option((), "words that should not")
    scale: float = option(4.0, "multiplies the gradient; 0 is off")

    def validate(self) -> None:
        if not (given := self.words + self.avoid) or not all(word.strip() for word in given):
            raise GuidekitError("the option words is needed, as in keywords:words=dog/park")

    def start(self, run: Run) -> None:
        self.wanted = [run.model.encode(word.strip()) for word in self.words]
        self.unwanted = [run.model.encode(word.strip()) for word in self.avoid]
        if max(map(len, self.wanted), default=0) > (run.settings.length or run.model.max_length):
            raise GuidekitError("one of the words has more tokens than a whole text")

    def edit_state(self, step: Step, state: Tensor, move: Move) -> Tensor | None:
        if step.last or not step.weight * self.scale:
            return None
        with torch.enable_grad():
            x = step.x_t.detach().requires_grad_()
            log_p = step.predict(Branch(step.condition), x).logits.log_softmax(-1)
            fit = sum((log_present(log_p, span) for span in self.wanted), log_p[:, 0, 0] * 0)
            fit = sum((log_absent(log_p, span) for span in self.unwanted), fit)
            (gradient,) = torch.autograd.grad(fit.sum(), x)
        return state + step.weight * self.scale * move.variance * gradient


def log_at_each_place(log_p: Tensor, span: list[int]) -> Tensor:
    """(rows, places) log-probability that the span starts there, if tokens were independent."""
    places = max(log_p.shape[1] - len(span) + 1, 0)
    return torch.stack([log_p[:, i : i + places, token] for i, token in enumerate(span)]).sum(0)


def log_absent(log_p: Tensor, span: list[int]) -> Tensor:
    return torch.log1p(-(1 - 1e-6) * log_at_each_place(log_p, span).exp()).sum(-1)


def log_present(log_p: Tensor, span: list[int]) -> Tensor:
    """log(1 − P(absent)), summed over where the span first occurs, which cannot underflow."""
    here = log_at_each_place(log_p, span)
    not_here = torch.log1p(-(1 - 1e-6) * here.exp())
    return (here + not_here.cumsum(-1) - not_here).logsumexp(-1) if here.shape[1] else here.sum(-1)


def guidance_methods() -> list[type[Guidance]]:
    return [Keywords]
