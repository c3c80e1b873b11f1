"""Count a group's cost. A text's cost does not depend on the batch that it is in.

So padding is not counted, and neither is the luck that two rows are equal and run once.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from guidekit.hooks.step import Step
from guidekit.sampling.decoders import Request


class Meter:
    """`passes` counts each network's calls for each text, and `flops` their work."""

    def __init__(self, texts: int) -> None:
        self.passes = [Counter[str]() for _ in range(texts)]
        self.flops = [0] * texts
        self._owners: list[int] = []  # the text of each row in the last pass that was counted
        self._cached: dict[Hashable, int] = {}  # the positions that a text's branch has encoded

    def count_pass(self, step: Step, network: str, rows: Sequence[int], flops: int) -> None:
        self._owners = [row // step.slots for row in rows]
        for text in self._owners:
            self.passes[text][network] += 1
            self.flops[text] += int(flops)

    def charge(self, flops: Sequence[int]) -> None:
        """Take a call of a plugin's own network. Whose texts it read is told by their number."""
        texts = len(self.flops)
        owners = self._owners
        if len(flops) != len(owners):
            owners = [number * texts // len(flops) for number in range(len(flops))]
        for text, own in zip(owners, flops, strict=True):
            self.flops[text] += own

    def count_requests(self, step: Step, requests: Sequence[Request], aside: bool = False) -> None:
        """The denoiser's passes of one step. As in a decoder, those `aside` cache nothing."""
        cached: dict[Hashable, int] = {}
        states_read = set()
        for request in requests:
            model, query = request.network.model, request.query
            rows = [row for row, count in enumerate(query.counts) if count]
            for row, flops in zip(rows, self._by_row(step, request, rows, cached), strict=True):
                if (request.network, id(query.state)) not in states_read:
                    flops += model.cost.state * step.length
                # A gradient takes a second product with each matrix.
                self.flops[row // step.slots] += 2 * flops if torch.is_grad_enabled() else flops
                self.passes[row // step.slots]["denoiser"] += 1
            states_read.add((request.network, id(query.state)))
        if not aside:
            self._cached = cached

    def _by_row(
        self, step: Step, request: Request, rows: list[int], cached: dict[Hashable, int]
    ) -> list[int]:
        """Each row's FLOPs. `cached` gains the positions whose keys and values are now final."""
        model, query = request.network.model, request.query
        cost = model.cost.without_layers(len(request.network.skip_layers), model.layers)
        frames = [model.frame(query.contexts[row]) for row in rows]
        if not model.left_to_right:
            widths = [model.label_states + frame.size + step.length for frame in frames]
            return [cost.of(n, n, query.counts[row]) for row, n in zip(rows, widths, strict=True)]

        block = model.fixed_block or step.run.settings.block or 1
        places, found = query.places.tolist(), []
        has_cache = model.has_cache and not torch.is_grad_enabled()
        for row, frame in zip(rows, frames, strict=True):
            head, wanted = len(frame.head), places[row][: query.counts[row]]
            edge = head + query.block_edge
            in_hand = _block_start(head + min(wanted), edge, block)
            last = head + max(wanted) - model.shift
            end = last + block - (last - edge) % block
            end = end if model.fills_last_block else min(end, head + step.length)

            branch = request.network, row // step.slots, query.contexts[row], query.label is None
            start = min(self._cached.get(branch, 0), _block_start(last, edge, block))
            if not start and row % step.slots:  # its first slot encodes what they all share
                start = min(_block_start(head + step.length - step.free_count, edge, block), end)
            start = start if has_cache else 0
            cached[branch] = min(in_hand, end)
            found.append(cost.of(end - start, end, model.fixed_block or len(wanted)))
        return found


def _block_start(position: int, edge: int, block: int) -> int:
    return max(position - (position - edge) % block, 0)
