"""What to tell the user about a patch that does not fit the installed release of its package."""

import importlib.metadata
import re
import sys
from pathlib import Path

from accel._registry._hooks import Patch
from accel._report._refusal import Refusal


def explained(patch: Patch, refusal: Refusal) -> Refusal:
    """The refusal, followed by the installed release, what is lost, and the newest release that works."""
    cause, sentences = refusal.cause, [refusal.predicate]
    package, _, newest = patch.tested_with.partition("==")
    installed = _installed(package, patch.module) if package else ""
    if cause == "absent":
        if _number(installed) <= _number(newest):  # it predates what the patch is for
            return refusal
        cause = "replaced"
    if patch.without:
        sentences.append(f"Without the patch, {patch.without}")
    if package:
        sentences.append(f"{package} {installed} is installed, and the newest release known to work is {newest}")
    return Refusal(cause, refusal.subject, ". ".join(sentences))


def is_missing(patch: Patch) -> bool:
    """Whether its package is imported, and has no such module. The patch would otherwise wait for it in silence."""
    package, *parts = patch.module.split(".")
    if not (patch.tested_with and parts) or patch.module in sys.modules:
        return False
    folders = [Path(folder) for folder in getattr(sys.modules.get(package), "__path__", ()) if Path(folder).is_dir()]
    places = [folder.joinpath(*parts) for folder in folders]
    return bool(places) and not any(place.exists() or any(place.parent.glob(f"{place.name}.*")) for place in places)


def _installed(package: str, module: str) -> str:
    """The imported code comes first, since a checkout on the path can hide what pip installed."""
    try:
        imported = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "")
        return str(imported or importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return "(an unknown release)"


def _number(release: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", release.partition("+")[0])]
