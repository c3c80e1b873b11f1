"""`load_model`: from a name to a model of any kind."""

import torch

from guidekit.models.continuous.model import ContinuousModel
from guidekit.models.hub.adapter import AdapterModel
from guidekit.models.hub.adapter_loading import StoredAdapter, load_base
from guidekit.models.hub.families import open_network, unsupported_by_name
from guidekit.models.hub.model import HubModel
from guidekit.models.layers.linear import use_int8, use_onednn
from guidekit.models.masked.denoiser import OwnMaskedModel
from guidekit.models.model import Model
from guidekit.models.storage.folder import TOKENIZER
from guidekit.models.storage.repository import Repository, open_repository
from guidekit.models.storage.weights import CONFIG, WEIGHTS
from guidekit.models.uniform.family import UniformFamily
from guidekit.models.uniform.model import UniformModel
from guidekit.plugin.registry import PluginFiles, Registry, Spec, as_registry
from guidekit.support import files, formats
from guidekit.support.devices import pick_device, prefers_onednn, sampling_precision
from guidekit.support.errors import GuidekitError, plugin_errors


def load_model(
    name: files.PathLike = "builtin",
    *,
    device: str = "auto",
    precision: str = "auto",
    family: Spec | None = None,
    trust_remote_code: bool = False,
    plugins: PluginFiles | Registry = (),
) -> Model:
    """A bundled model, a folder, or a hub id as `owner/name[@revision]`.

    It may be guidekit's own, or a Hugging Face masked network. Such a network is held in bf16
    where `precision` means that, and its repository's code runs only with `trust_remote_code`.
    A model that is loaded in int8 samples in int8 only.
    """
    place = pick_device(device)
    precision = sampling_precision(place, precision)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = read_model(name, place, dtype, family, trust_remote_code, plugins)
    speed_up(model, int8=precision == "int8")
    return model


def speed_up(model: Model, *, int8: bool) -> None:
    """Give the network's linear layers the kernels that suit the device."""
    if int8:
        use_int8(model.heavy_parts())
        model.int8 = True
    elif prefers_onednn(model.device):
        use_onednn(model.network)


def read_model(
    name: files.PathLike,
    place: torch.device,
    dtype: torch.dtype,
    family: Spec | None = None,
    trust_remote_code: bool = False,
    plugins: PluginFiles | Registry = (),
) -> Model:
    """The model as it is stored, with torch's own layers."""
    repository = open_model_repository(str(name))
    config, kind = repository.config, repository.config.get("kind")

    model: Model
    if "format_version" not in config:
        origin = open_network(repository, family, trust_remote_code, as_registry(plugins))
        if isinstance(origin.family, UniformFamily):
            fault = f"cannot load {name} as a {origin.family.name} model"
            with plugin_errors(fault, passing=(GuidekitError,)):
                model = UniformModel(origin.source, origin.family, place, dtype)
        else:
            model = HubModel.load(origin, place, dtype)
    elif family is not None:
        raise GuidekitError(f"--family is for Hugging Face networks, and {name} is guidekit's own")
    elif kind == AdapterModel.kind:
        stored, registry = StoredAdapter.read(repository), as_registry(plugins)
        model = load_base(stored.base, str(name), place, dtype, trust_remote_code, registry)
        stored.fold_into(model)
    else:
        own = OwnMaskedModel if kind == OwnMaskedModel.kind else ContinuousModel
        formats.check_header(config, own.kind, repository.folder / CONFIG)
        model = own.load(str(name), repository.require(WEIGHTS, TOKENIZER), config, place)
    model.network.eval().requires_grad_(False)
    return model


def open_model_repository(name: str) -> Repository:
    """Where a model cannot be had and would not run anyway, the error says the latter."""
    try:
        return open_repository(name, "model")
    except GuidekitError as error:
        raise unsupported_by_name(name) or error from None
