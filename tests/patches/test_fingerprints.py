"""The table of upstream's fingerprints, and the command that makes it."""

import re
import runpy
from pathlib import Path

import make_fingerprints
import transformers
from make_fingerprints import read, update

import accel
from accel.patches.fingerprints import FINGERPRINTS


def patch_sources():
    files = Path(accel.__file__).with_name("patches").rglob("*.py")
    return "\n".join(file.read_text("utf-8") for file in files if file.name != "fingerprints.py")


def test_the_patches_use_every_entry_and_hold_no_hash():
    assert set(re.findall(r'FINGERPRINTS\["(.*?)"\]', patch_sources())) == FINGERPRINTS.keys()
    assert re.findall(r"\b[0-9a-f]{12}\b", patch_sources()) == []


def test_the_table_is_the_generators():
    assert list(FINGERPRINTS) == list(make_fingerprints.ENTRIES)
    assert all(FINGERPRINTS.values())
    assert make_fingerprints.TABLE.read_text("utf-8") == make_fingerprints.render(FINGERPRINTS)


def test_the_installed_transformers_agrees_with_the_table():
    found = read("transformers", transformers.__version__, Path(transformers.__file__).parents[1])
    assert {"rotate_half", "RMSNorm.forward", "get_rope_index", "ForCausalLMLoss"} <= found.keys()
    assert [(name, digest) for name in found for digest in found[name] if digest not in FINGERPRINTS[name]] == []


def test_new_code_is_shown_and_taken_only_once_accepted(tmp_path, capsys):
    module, table = tmp_path / "transformers/activations.py", tmp_path / "table.py"
    module.parent.mkdir()
    table.write_text("FINGERPRINTS = {}")
    found = {entry.package: {} for entry in make_fingerprints.ENTRIES.values()}

    def publish(release, result):
        module.write_text(f"class SiLUActivation:\n    def forward(self, x):\n        return {result}")
        found["transformers"][release] = read("transformers", release, tmp_path)

    def releases_in_the_table():
        return list(runpy.run_path(str(table))["FINGERPRINTS"]["SiLUActivation.forward"].values())

    publish("9.0.0", "silu(x)")
    assert update(table, found, accept=True)
    publish("9.1.0", "silu( x )  # the same code")
    assert update(table, found, accept=False)

    publish("9.2.0", "relu(x)")
    assert not update(table, found, accept=False)
    assert "-    return silu(x)\n+    return relu(x)" in capsys.readouterr().out
    assert releases_in_the_table() == ["transformers 9.0.0 to 9.1.0"]
    assert update(table, found, accept=True)
    assert releases_in_the_table() == ["transformers 9.0.0 to 9.1.0", "transformers 9.2.0"]
