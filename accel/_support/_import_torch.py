"""Import torch so that a broken device extension, such as torch_npu without CANN, is not fatal.

torch loads such extensions as the last step of its import, and fails with them. Taking that step
separately leaves `accel.status()` and `accel doctor` able to say what is wrong.
"""

import importlib.util
import os
import sys

from accel._support._log import describe, warn_once

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"

if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "accel needs PyTorch, which is not installed. Install the build for your device, "
        "or install accel with its `demo` extra",
        name="torch",
    )

if "torch" not in sys.modules and os.environ.get(_AUTOLOAD, "1") == "1":
    _was_set = _AUTOLOAD in os.environ
    os.environ[_AUTOLOAD] = "0"
    try:
        import torch
    finally:
        os.environ[_AUTOLOAD] = "1"
        if not _was_set:
            del os.environ[_AUTOLOAD]
    try:
        torch._import_device_backends()
    except Exception as error:
        warn_once(f"a device extension of PyTorch failed to load: {describe(error.__cause__ or error)}")
