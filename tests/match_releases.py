"""Match every patch against each transformers release, and print the table. Exits with 1 on an unexpected refusal.

    python tests/match_releases.py                 # all since 4.57.1
    python tests/match_releases.py 5.3.0 5.17.0

No model runs. A release is imported in a fork of one process that already holds torch, and without the other
models, whose files take most of an import. Reading its text alone would miss decorators and registries.
"""

import argparse
import importlib
import io
import itertools
import logging
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import accel
from accel._api._status import table
from accel._models._families import FAMILIES
from accel._support._log import Unavailable, logger
from accel._support._runtime import require

OLDEST = "4.57.1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "accel/releases")
EXPECTED = "as expected: "
MODEL_TYPES = [family.model_type for family in FAMILIES]
# Slow to import, and the same for every release.
SHARED = ["torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp", "torch.nn.attention.flex_attention"]
# transformers imports these if it finds them, and an old release may not know today's.
HIDDEN = ["accelerate", "kernels", "peft", "scipy", "sklearn", "torchao", "torchaudio", "torchvision"]


def number(release):
    return tuple(map(int, release.split(".")))


def published(package="transformers", oldest=OLDEST):
    command = [sys.executable, "-m", "pip", "index", "versions", package]
    listing = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout
    found = re.search(r"Available versions: (.*)", listing)[1].split(", ")
    return [release for release in found if re.fullmatch(r"[\d.]+", release) and number(release) >= number(oldest)]


def fetch(release, cache):
    folder = cache / f"{release}-{len(FAMILIES)}"  # a new family needs a new copy
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            target = Path(scratch, release)
            arguments = ["install", "--quiet", "--no-deps", f"--target={target}", f"transformers=={release}"]
            # uv is the faster, but does not read pip's settings for a mirror.
            if subprocess.run([sys.executable, "-m", "uv", "pip", *arguments, "--no-cache"]).returncode:
                subprocess.run([sys.executable, "-m", "pip", *arguments, "--no-compile"], check=True)
            _drop_other_models(target / "transformers")
            target.rename(folder)
    return folder


def _drop_other_models(package):
    shared = [
        file for file in package.rglob("*.py") if file.relative_to(package).parts[0] not in ("models", "__init__.py")
    ]
    imported = {name for file in shared for name in re.findall(r"from \.+models\.(\w+)", file.read_text("utf-8"))}
    for model in (package / "models").iterdir():
        if model.is_dir() and model.name not in {*MODEL_TYPES, *imported, "encoder_decoder"}:
            shutil.rmtree(model)


def match(folder):
    """By each family that the release has: why each refused patch is so. For a process without transformers."""
    sys.path.insert(0, str(folder))
    sys.modules.update(dict.fromkeys(HIDDEN))
    # One set of dependencies serves all releases, so their pins are not checked.
    pins = sys.modules["transformers.dependency_versions_check"] = types.ModuleType("pins")
    pins.dep_version_check = lambda *_: None
    warnings = io.StringIO()
    logger.addHandler(logging.StreamHandler(warnings))
    present = [family for family in FAMILIES if (folder / "transformers/models" / family.model_type).exists()]
    broken = {family: why for family in present if (why := _why_no_import(family.module))}
    patches = accel.patch_all(fused_loss=True, mixed_batches=True, compact=True).patches
    refused = [p for p in patches if p.state != "applied" and "does not cover" not in p.reason]

    def reason(family, patch):
        # A patch keeps quiet if the release predates what it is for.
        is_expected = f"patch {patch.name} cannot be applied to {patch.module}:" not in warnings.getvalue()
        return broken.get(family) or EXPECTED * is_expected + patch.reason

    return {f.model_type: {p.name: reason(f, p) for p in refused if p.module == f.module} for f in present}


def _why_no_import(module):
    try:
        require(module)
    except Unavailable as error:
        return str(error)


def report(results):
    """`results` is what `match` found, by release. Neighbours that came out alike share a row."""
    rows, refusals = [["", *MODEL_TYPES]], []
    for found, group in itertools.groupby(results, results.get):
        first, *rest = group
        span = f"{first} to {rest[-1]}" if rest else first
        rows.append([span, *(_cell(family, found.get(family.model_type)) for family in FAMILIES)])
        refusals += [[span, model, name, reason] for model in found for name, reason in found[model].items()]
    applied = table(f"Patches that apply, in {len(results)} releases (-: the release lacks the family)", rows)
    return applied + (f"\n\n{table('Refused', refusals)}" if refusals else "")


def _cell(family, refused):
    return "-" if refused is None else f"{len(family.patches) - len(refused)}/{len(family.patches)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="*", help=f"by default, all since {OLDEST}")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where the releases are kept")
    options = parser.parse_args()
    for variable in ("ACCEL_DISABLE", "ACCEL_SKIP", "RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"):
        os.environ.pop(variable, None)  # each would silence a refusal
    for module in SHARED:
        importlib.import_module(module)
    results = {}
    for release in sorted(options.releases or published(), key=number):
        print(f"transformers {release}", file=sys.stderr)
        with multiprocessing.get_context("fork").Pool(1) as child:
            results[release] = child.apply(match, [fetch(release, options.cache)])
    print(report(results))
    reasons = [why for found in results.values() for refused in found.values() for why in refused.values()]
    return int(not all(why.startswith(EXPECTED) for why in reasons))


if __name__ == "__main__":
    sys.exit(main())
