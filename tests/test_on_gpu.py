"""The runner of the GPU's steps, on steps that need none."""

import on_gpu
from accel._cli import main
from on_gpu import Stage


def statement(code):
    return ["timeit", "--number=1", "--repeat=1", code]


def test_a_step_that_fails_or_overruns_is_reported_and_the_rest_still_run(tmp_path, capsys):
    stuck = statement("import time; time.sleep(600)")
    plan = [
        Stage(600, {"bad": statement("1 / 0")}),
        Stage(3, {"stuck": stuck}),
        Stage(600, {"good": statement("print(7)")}),
    ]
    assert not on_gpu.run(plan, tmp_path, tmp_path)
    out = capsys.readouterr().out
    assert ["bad: FAILED" in out, "stuck: out of time" in out, "good: ok" in out] == [True] * 3
    assert "ZeroDivisionError" in (tmp_path / "bad.log").read_text()
    assert (tmp_path / "good.log").read_text().startswith("7")
    assert on_gpu.run(plan[2:], tmp_path, tmp_path)


def test_the_commands_are_ones_that_accel_takes(tmp_path, monkeypatch):
    ran = []
    for command in ("bench", "check"):
        monkeypatch.setattr(f"accel._cli.{command}.run", lambda options: ran.append(options) or 0)
    stages = on_gpu.stages(tmp_path, tmp_path)
    commands = [each for stage in stages for each in (*stage.steps.values(), *stage.warm_ups) if each[0] == "accel"]
    assert [main(command[1:]) for command in commands] == [0] * len(ran)
    assert stages[-1].seconds + 2 * on_gpu.GRACE < 10 * 60 - 15  # which leaves time to look for the GPU
