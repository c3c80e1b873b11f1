"""A network's files, as a family plugin sees them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from guidekit.models.quiet import quiet_transformers
from guidekit.models.repository import Repository, open_repository
from guidekit.support.errors import GuidekitError, out_of_memory, reason

# The first of these that a repository's `auto_map` lists is the class with the output layer.
_AUTO_CLASSES = ("AutoModelForMaskedLM", "AutoModel", "AutoModelForCausalLM")


@dataclass(frozen=True)
class Source:
    """Loads from one folder or commit. Its code runs only if the user has trusted it."""

    repository: Repository
    trust_remote_code: bool = False

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def config(self) -> dict[str, Any]:
        """What config.json holds."""
        return self.repository.config

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", "")).lower()

    @property
    def architecture(self) -> str:
        """The name of the class that saved it, or an empty string."""
        return str(next(iter(self.config.get("architectures") or ()), ""))

    def has(self, file: str) -> bool:
        return self.repository.has(file)

    def other(self, name: str) -> "Source":
        """Another folder or hub id, such as the home of a tokenizer. Its code is never run."""
        return Source(open_repository(name, "model"))

    def load_network(
        self, cls: Any, dtype: torch.dtype, *, check: bool = True, **options: Any
    ) -> Any:
        """The network, by a class of `transformers`. Weights that it would lack are an error.

        `check=False` is for a class that cannot report them.
        """
        arguments = self._location() | {"dtype": dtype} | options
        with self._loading("the weights"):
            if not check:
                return cls.from_pretrained(**arguments)
            network, report = cls.from_pretrained(**arguments, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise GuidekitError(
                f"{self.name} is no masked model: it has no weights for {missing[0]}"
            )
        return network

    def load_with_own_code(self, dtype: torch.dtype, *, check: bool = True) -> Any:
        """The network, by the class that its repository brings."""
        import transformers

        listed = [name for name in _AUTO_CLASSES if name in self.config.get("auto_map", {})]
        if not listed:
            raise GuidekitError(f"{self.name} needs its own code, and its config.json names none")
        if not self.trust_remote_code:
            raise GuidekitError(
                f"{self.name} needs code from its repository; read that code, "
                "and add --trust-remote-code to run it"
            )
        auto_class = getattr(transformers, listed[0])
        try:
            return self.load_network(auto_class, dtype, check=check, trust_remote_code=True)
        except GuidekitError as error:
            if transformers.__version__.startswith("4."):
                raise
            raise GuidekitError(f"{error}; its code may need transformers 4.57") from error

    def load_tokenizer(self, cls: Any) -> Any:
        with self._loading("the tokenizer"):
            return cls.from_pretrained(**self._location())

    def _location(self) -> dict[str, Any]:
        repository = self.repository
        return {
            "pretrained_model_name_or_path": repository.hub_id or str(repository.folder),
            "trust_remote_code": False,
        } | ({"revision": repository.revision} if repository.hub_id else {})

    @contextlib.contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        try:
            with quiet_transformers():
                yield
        except Exception as error:  # the hub, the network and each format have their own kinds
            if out_of_memory(error):
                raise
            raise GuidekitError(f"cannot load {what} of {self.name}: {reason(error)}") from error
