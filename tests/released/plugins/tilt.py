"""The guidance method tilt."""

import torch

from guidekit import Branch, Guidance, Prediction, Step, option


class Tilt(Guidance):
    """Classifier-free guidance whose push on each token levels off at a limit."""

    name = "tilt"
    hook_version = 1

    # Typed fields are options: --guidance tilt:scale=2,limit=0.5
    scale: float = option(4.0, "1 is plain conditioning")
    limit: float = option(1.0, "the longest push", low=0.001)

    def branches(self, step: Step) -> dict[str, Branch]:
        # step.scale applies the schedule and the mask. At 1, ask for nothing.
        if step.scale(self.scale) == 1:
            return {}
        return {"c": Branch(step.condition), "u": Branch(None)}

    def combine(self, step: Step, predictions: dict[str, Prediction]) -> Prediction:
        c, u = predictions["c"], predictions["u"]
        push = (step.scale(self.scale) - 1) * (c.x0 - u.x0)
        size = (push.norm(dim=-1, keepdim=True) / self.limit).clamp(min=1e-8)
        return c.with_x0(c.x0 + push * torch.tanh(size) / size)


def guidance_methods() -> list[type[Guidance]]:
    return [Tilt]
