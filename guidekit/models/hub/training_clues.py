"""How dllm trained a network. Its config does not say, so the other files and the path must."""

import pickletools
import re
import zipfile
from itertools import pairwise
from typing import Any

from guidekit.models.storage.repository import Repository

_ARGUMENTS = "training_args.bin"
_MEMO_OPCODES = ("BINPUT", "LONG_BINPUT", "MEMOIZE")
_TRUTH_OPCODES = {"NEWTRUE": True, "NEWFALSE": False}


def is_block_causal(repository: Repository) -> bool | None:
    """Whether a decoder that dllm converted was trained by `bd3lm`, and not by `mdlm`.

    It is None if nothing tells, and False for any other network.
    """
    if not _is_converted(repository):
        return False
    arguments = _training_arguments(repository)
    if "time_epsilon" in arguments:  # both trainers have it, and dllm's others do not
        return "block_size" in arguments
    for name in repository.nearest_names:
        by_blocks, whole = bool(re.search("bd3-?lm", name.lower())), "mdlm" in name.lower()
        if by_blocks or whole:
            return None if by_blocks and whole else by_blocks
    return None


def is_shifted(repository: Repository) -> bool:
    """Whether dllm trained a converted decoder to give a place's logits one place earlier."""
    if not _is_converted(repository):
        return False
    return _training_arguments(repository).get("right_shift_logits") is True


def trained_block(repository: Repository) -> int | None:
    """The size of the blocks on which `bd3lm` trained it, if its trainer has left that."""
    size = _training_arguments(repository).get("block_size")
    return size if isinstance(size, int) and size > 0 else None


def _is_converted(repository: Repository) -> bool:
    return str(repository.config.get("model_type")).lower().startswith("a2d-")


def _training_arguments(repository: Repository) -> dict[str, Any]:
    """Each string in the trainer's pickle, with the value after it. Nothing is unpickled."""
    if not repository.has(_ARGUMENTS):
        return {}
    try:
        with zipfile.ZipFile(repository.folder / _ARGUMENTS) as archive:
            (pickle,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            values = [
                _TRUTH_OPCODES.get(opcode.name, value)
                for opcode, value, _ in pickletools.genops(archive.read(pickle))
                if opcode.name not in _MEMO_OPCODES
            ]
    except (OSError, ValueError, zipfile.BadZipFile):  # such as a Git LFS pointer
        return {}
    return {name: value for name, value in pairwise(values) if isinstance(name, str)}
