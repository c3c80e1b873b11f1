import torch

from guidekit import Branch, Guidance, option


class Fade(Guidance):
    """Classifier-free guidance that weakens from the first token to the last."""

    name = "fade"
    scale: float = option(4.0, "at the first token")
    floor: float = option(0.0, "share of the push left at the last token", low=0, high=1)

    def branches(self, step):
        if step.scale(self.scale) == 1:
            return {}  # at rest: the loop makes the plain prediction
        return {"c": Branch(step.condition), "u": Branch(None)}

    def combine(self, step, predictions):
        c, u = predictions["c"], predictions["u"]
        fade = torch.linspace(1, self.floor, c.x0.shape[1], device=c.x0.device)[:, None]
        return c.with_x0(c.x0 + (step.scale(self.scale) - 1) * fade * (c.x0 - u.x0))


def guidance_methods():
    return [Fade]
