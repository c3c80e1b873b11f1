"""Count a run's FLOPs with torch's own counter."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import guidekit

# Products that torch's counter does not know.
MORE_OPERATIONS = {
    torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1],
    torch.ops.aten._grouped_mm: lambda a, b, *_, **__: 2 * a.numel() * b[-1],
    torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * x.numel() * weight[0],
}


def counted(model, make=guidekit.sample, **options):
    """What the row says of one text, and what torch counts."""
    samples = make(model=model, n=1, **options)
    counter = FlopCounterMode(display=False, custom_mapping=MORE_OPERATIONS)
    with sdpa_kernel(SDPBackend.MATH), counter:
        (sample,) = samples
    return sample.flops, counter.get_total_flops()
