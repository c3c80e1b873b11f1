"""The lexical guidance of Gulrajani and Hashimoto, 2305.18619."""

import torch
from torch import Tensor

from guidekit import MASK, Branch, Guidance, GuidekitError, Move, Prediction, Run, Step, option

_RULED_OUT = -40.0  # the log-probability of a token at a place that holds another


class Keywords(Guidance):
    """Raise the probability that words appear in the text, or do not."""

    name = "keywords"
    processes = ("continuous", "masked")
    example = "words=dog,avoid=the"
    words: tuple[str, ...] = option((), "words that should appear")
    avoid: tuple[str, ...] = option((), "words that should not")
    scale: float = option(4.0, "multiplies the push; 0 is off", by_process={"masked": 1})

    def validate(self) -> None:
        if not (given := self.words + self.avoid) or not all(word.strip() for word in given):
            raise GuidekitError("the option words is needed, as in keywords:words=dog/park")

    def start(self, run: Run) -> None:
        self.wanted = [run.model.encode(word.strip()) for word in self.words]
        self.unwanted = [run.model.encode(word.strip()) for word in self.avoid]
        if max(map(len, self.wanted), default=0) > (run.settings.length or run.model.max_length):
            raise GuidekitError("one of the words has more tokens than a whole text")
        run.predict_everywhere()

    def edit_state(self, step: Step, state: Tensor, move: Move) -> Tensor | None:
        """Continuous: a step along the gradient."""
        if step.process != "continuous" or step.last or not step.weight * self.scale:
            return None
        with torch.enable_grad():
            x = step.x_t.detach().requires_grad_()
            log_p = step.predict(Branch(step.condition), x).logits.log_softmax(-1)
            (gradient,) = torch.autograd.grad(log_fit(log_p, self.wanted, self.unwanted).sum(), x)
        return state + step.weight * self.scale * move.variance * gradient

    def edit_prediction(self, step: Step, prediction: Prediction) -> Prediction | None:
        """Masked: Bayes' rule. Weigh each token by the chance of success with it in place."""
        if step.process != "masked" or not step.weight * self.scale:
            return None
        # Only the words' tokens matter. All others are alike, and share one last column.
        tokens = sorted({token for span in self.wanted + self.unwanted for token in span})
        other = len(tokens)
        column = step.x_t.new_full((prediction.x0.shape[-1],), other)
        column[tokens] = torch.arange(other, device=column.device)
        wanted, unwanted = (
            [[tokens.index(token) for token in span] for span in spans]
            for spans in (self.wanted, self.unwanted)
        )

        certain = _RULED_OUT * (1 - torch.eye(other + 1, device=column.device)[:, :other])
        masked = (step.x_t == MASK)[..., None]
        log_p = prediction.x0[..., tokens].where(masked, certain[column[step.x_t]])

        # (rows, place that is tried, column that is tried there, length, tokens)
        tried = torch.eye(step.length, dtype=torch.bool, device=column.device)[:, None, :, None]
        trials = torch.where(tried, certain[:, None], log_p[:, None, None])
        chances = log_fit(trials.flatten(0, 2), wanted, unwanted).view(trials.shape[:3])
        return prediction.with_x0(prediction.x0 + step.weight * self.scale * chances[..., column])


def log_fit(log_p: Tensor, wanted: list[list[int]], unwanted: list[list[int]]) -> Tensor:
    """(rows,) log-probability that all wanted spans appear, and no unwanted one."""
    terms = [log_present(log_p, span) for span in wanted]
    terms += [log_absent(log_p, span) for span in unwanted]
    return torch.stack(terms).sum(0)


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
