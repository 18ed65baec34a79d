"""Check which patches apply to each release of transformers, and print a table.

    python tools/match_releases.py                 # all since 4.57.1
    python tools/match_releases.py 5.3.0 5.17.0

The exit status is 1 if a patch does not apply to a release that has the code which the patch is for.

No model runs. A release is imported in a fork of one process that already holds torch, and without the other
models, whose files take most of an import. Reading its text alone would miss decorators and registries.
"""

import argparse
import importlib
import itertools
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
from accel._models._families import FAMILIES
from accel._support._log import Unavailable
from accel._support._runtime import require
from accel._support._text import table

OLDEST = "4.57.1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "accel/releases")
WATCHERS = "status", "closed_blocks"
SHARED_BY_ALL = "all"  # stands for a family, where a patch is of none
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
    """By each family that the release has: each refused patch's cause and reason. For a fresh process."""
    sys.path.insert(0, str(folder))
    sys.modules.update(dict.fromkeys(HIDDEN))
    # One set of dependencies serves all releases, so their pins are not checked.
    pins = sys.modules["transformers.dependency_versions_check"] = types.ModuleType("pins")
    pins.dep_version_check = lambda *_: None
    present = [family for family in FAMILIES if (folder / "transformers/models" / family.model_type).exists()]
    broken = {family: why for family in present if (why := _why_no_import(family.module))}
    found = {SHARED_BY_ALL: {}}
    try:
        patches = accel.patch_all(fused_loss=True, compact=True, mixed_batches=True).patches
    except RuntimeError as error:  # this option raises where the others are skipped
        found[SHARED_BY_ALL]["mixed_batches"] = ("failed", str(error))
        patches = accel.patch_all(fused_loss=True, compact=True).patches
    refused = [p for p in patches if p.state != "applied" and p.cause != "not asked for"]
    for family in present:
        own = [p for p in refused if p.module == family.module and p.name in (*family.patches, *WATCHERS)]
        found[family.model_type] = {p.name: (p.cause or "failed", broken.get(family, p.reason)) for p in own}
    outside = [p for p in refused if re.match(r"transformers\.(?!models\.)", p.module)]
    found[SHARED_BY_ALL] |= {p.name: (p.cause or "failed", p.reason) for p in outside}
    return found


def is_expected(name, cause):
    """Whether the release merely predates what the patch is for. A watcher gives that cause for any misfit."""
    return cause == "absent" and name not in WATCHERS


def _why_no_import(module):
    try:
        require(module)
    except Unavailable as error:
        return str(error)


def report(results):
    """`results` is what `match` found, by release. Neighbours that came out alike share a row."""
    rows, refusals = [["", *MODEL_TYPES]], {"Absent, as expected": [], "Refused": []}
    for found, group in itertools.groupby(results, results.get):
        first, *rest = group
        span = f"{first} to {rest[-1]}" if rest else first
        rows.append([span, *(_cell(family, found.get(family.model_type)) for family in FAMILIES)])
        for model, refused in found.items():
            for name, (cause, reason) in refused.items():
                title = "Absent, as expected" if is_expected(name, cause) else "Refused"
                refusals[title].append([span, model, name, cause, reason])
    applied = table(
        f"Patches that apply in {len(results)} releases (a dash means that the release lacks the model)", rows
    )
    return "\n\n".join([applied, *(table(title, lines) for title, lines in refusals.items() if lines)])


def _cell(family, refused):
    return "-" if refused is None else f"{len(set(family.patches) - refused.keys())}/{len(family.patches)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="*", help=f"Check these releases (default: all since {OLDEST}).")
    parser.add_argument(
        "--cache", type=Path, default=CACHE, help="Keep the downloaded releases in this folder (default: %(default)s)."
    )
    options = parser.parse_args()
    for variable in ("ACCEL_DISABLE", "ACCEL_SKIP"):
        os.environ.pop(variable, None)  # each would switch patches off
    for module in SHARED:
        importlib.import_module(module)
    results = {}
    for release in sorted(options.releases or published(), key=number):
        print(f"Checking transformers {release}", file=sys.stderr)
        with multiprocessing.get_context("fork").Pool(1) as child:
            results[release] = child.apply(match, [fetch(release, options.cache)])
    print(report(results))
    refusals = [each for found in results.values() for refused in found.values() for each in refused.items()]
    return int(not all(is_expected(name, cause) for name, (cause, _) in refusals))


if __name__ == "__main__":
    sys.exit(main())
