"""Load other people's models through `transformers`, never running their code."""

from typing import Any

import torch

from guidekit.support.errors import GuidekitError, reason


def load_pretrained(name: str, auto_class: str, role: str, **config: Any) -> tuple[Any, Any]:
    """The network and the tokenizer of a folder or hub id. `role` names it in a message."""
    import transformers
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        network, report = getattr(transformers, auto_class).from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **config
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the network and each format have their own kinds
        raise GuidekitError(
            f"cannot load {role} {name} from a folder or the Hugging Face hub: {reason(error)}"
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
    if untrained := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise GuidekitError(f"{name} cannot be {role}: it has no weights for {untrained[0]}")
    return network.eval(), tokenizer
