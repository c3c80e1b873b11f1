"""The decoders of one batch: one for each network that its plugins call."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from guidekit.hooks.run import Run
from guidekit.models.decoder import Decoder, Decoding, Query
from guidekit.models.model import Model
from guidekit.models.prediction import Prediction


class Network(NamedTuple):
    model: Model
    skip_layers: tuple[int, ...]


class Request(NamedTuple):
    network: Network
    query: Query


class Decoders:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: dict[Network, Decoder] = {}

    def predict(self, requests: Sequence[Request], *, aside: bool = False) -> list[Prediction]:
        """A prediction for each request. Those for one network are made together."""
        numbers_by_network = defaultdict(list)
        for number, request in enumerate(requests):
            numbers_by_network[request.network].append(number)

        made: dict[int, Prediction] = {}
        for network, numbers in numbers_by_network.items():
            queries = [requests[number].query for number in numbers]
            predictions = self._decoder(network).predict(queries, aside=aside)
            made.update(zip(numbers, predictions, strict=True))
        return [made[number] for number in range(len(requests))]

    def _decoder(self, network: Network) -> Decoder:
        if network not in self._open:
            run = self._run
            decoding = Decoding(
                run.temperature, run.bf16, run.settings.block, network.skip_layers, run.unit
            )
            self._open[network] = network.model.decoder(decoding)
        return self._open[network]
