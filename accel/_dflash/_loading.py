"""From a checkpoint, only config.json and safetensors are read."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from accel._dflash._draft import DFlashDraft, require_fit
from accel._dflash._settings import read
from accel._support._runtime import require

_CONFIG, _WEIGHTS = "config.json", "model*.safetensors"
_MOST_NAMED = 4  # tensors, in a message


def load_dflash(name: str | os.PathLike[str], model: Any, *, revision: str | None = None) -> nn.Module:
    """Loads a DFlash draft model, to pass to `generate` as `assistant_model`.

    Only `config.json` and the safetensors files are read, so no code from the checkpoint runs. Generating with the
    draft needs `accel.patch_all()`.

    Args:
        name: A local folder or a repository on the Hugging Face Hub, in the format of z-lab's drafts or of
            Model-Optimizer's exports.
        model: The model that the draft was trained for.
        revision: The branch, tag or commit of the repository.

    Returns:
        The frozen draft, on the device and in the dtype of `model`.

    Raises:
        ValueError: If the checkpoint is not a DFlash draft that accel supports, or was made for a model of other sizes.
        OSError: If `config.json` cannot be found or read.

    Example::

        draft = accel.speculation.load_dflash("path/to/draft", model)
        model.generate(**inputs, assistant_model=draft)
    """
    folder = Path(name)
    if isinstance(name, str) and not folder.exists():
        download = require("huggingface_hub").snapshot_download
        folder = Path(download(name, revision=revision, allow_patterns=[_CONFIG, _WEIGHTS]))
    try:
        config, settings = read(json.loads((folder / _CONFIG).read_text(encoding="utf-8")))
        require_fit(config, settings, model)
        draft = DFlashDraft(config, settings, model.dtype, model.device)
        draft.load_state_dict(_weights(folder, draft.state_dict()))
    except ValueError as error:
        raise ValueError(f"accel cannot load the DFlash draft {name}: {error}") from error
    return draft


def _weights(folder: Path, expected: dict[str, Tensor]) -> dict[str, Tensor]:
    files, load = sorted(folder.glob(_WEIGHTS)), require("safetensors.torch").load_file
    if not files:
        raise ValueError(f"it has no {_WEIGHTS}")
    found = {name: tensor for file in files for name, tensor in load(file).items()}
    common = found.keys() & expected.keys()
    faults = {
        "has unknown tensors": found.keys() - common,
        "lacks tensors": expected.keys() - common,
        "has tensors whose shapes do not match its config": {n for n in common if found[n].shape != expected[n].shape},
        "has quantised tensors": {n for n in common if not found[n].is_floating_point() or found[n].itemsize == 1},
    }
    for fault, names in faults.items():
        if names:
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            raise ValueError(f"it {fault}: {', '.join(sorted(names)[:_MOST_NAMED])}{more}")
    return found
