"""verl imports this in each of its processes, for everyone who has accel installed."""

import importlib
import os

if os.environ.get("ACCEL_OPTIONS", "").strip():
    try:
        importlib.import_module("accel.auto")
    except Exception as error:  # verl would swallow it, and train unpatched
        raise SystemExit(f"accel: {error}") from error
