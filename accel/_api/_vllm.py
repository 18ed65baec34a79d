"""How `patch_all()` reaches vLLM's other processes: through the environment, and vLLM's entry point."""

import json
import os
from typing import Any

OPTIONS = "_ACCEL_PATCH_ALL"


def mode() -> str:
    value = os.environ.get("ACCEL_VLLM", "").strip().lower()
    if value not in ("", "auto", "force"):
        raise ValueError(f"ACCEL_VLLM is {value!r}. Choose from auto and force, or unset it")
    return value


def hand_down(options: dict[str, Any] | None) -> None:
    if options is None:
        os.environ.pop(OPTIONS, None)
    else:
        os.environ[OPTIONS] = json.dumps(options)


def load() -> None:
    """vLLM calls this in each of its processes, for everyone who has accel installed."""
    if mode() or OPTIONS in os.environ:
        from accel import patch_all

        patch_all(**json.loads(os.environ.get(OPTIONS, "{}")))
