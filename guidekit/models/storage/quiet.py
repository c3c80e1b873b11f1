"""Keep `transformers` from repeating guidekit's messages."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No warnings and no loading bars. A download still shows its progress in a terminal."""
    from huggingface_hub import constants, utils
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_bars:
        logging.disable_progress_bar()  # this turns off the hub's bars too
        if sys.stderr.isatty() and constants.HF_HUB_DISABLE_PROGRESS_BARS is None:
            utils.enable_progress_bars()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
