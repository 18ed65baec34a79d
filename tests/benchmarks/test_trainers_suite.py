"""The trainers suite really runs. Nothing here asserts a speed."""

import math

import pytest

from accel._cli import main
from accel.benchmarks.runner import result_file


@pytest.mark.on_demand
@pytest.mark.parametrize(("package", "case"), [("trl", "TRL DPO"), ("swift", "ms-swift DPO")], ids=["trl", "ms_swift"])
def test_a_pair_has_stocks_loss_and_shares_its_image(package, case, tmp_path):
    pytest.importorskip(package)
    options = ["--device=cpu", "--rounds=1", f"--cases={case}", f"--out={tmp_path / 'run.json'}"]
    assert main(["bench", "trainers", *options]) == 0
    stock, fused, compact = rows = result_file.load(tmp_path / "run.json").rows
    assert {(row.case, len(row.seconds), row.failure) for row in rows} == {(case, 1, "")}
    assert stock.metrics["last_figure"] != pytest.approx(math.log(2), abs=1e-3)  # any pair's loss before training
    for row in (fused, compact):
        assert row.metrics["last_figure"] == pytest.approx(stock.metrics["last_figure"], rel=1e-3)
    assert compact.metrics["patches_saved"] == 0.5
