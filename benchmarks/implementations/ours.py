"""accel, with each set of options that is measured."""

from typing import Any

from accel._dispatch._route import functions
from accel._graph import graphs_for
from accel.benchmarks.runner.implementation import Implementation


def _accel(name: str, colour: str, **fields: Any) -> Implementation:
    arguments = ", ".join(f"{option}={value}" for option, value in fields.get("options", {}).items())
    meaning = f"accel with patch_all({arguments})."
    return Implementation(name, colour, is_accel=True, help=meaning, op=lambda op: functions[op], **fields)


ACCEL = _accel("accel", "#009e73", order=60)
ACCEL_FUSED = _accel("accel-fused", "#004d38", order=70, options={"fused_loss": True})
ACCEL_COMPACT = _accel("accel-compact", "#66a61e", order=80, options={"fused_loss": True, "compact": True})
ACCEL_REUSE = _accel("accel-reuse", "#0072b2", order=81, options={"reuse": True})
ACCEL_UINT8 = _accel("accel-uint8", "#e6ab02", order=82, options={"uint8_pixels": True})
ACCEL_REUSE_UINT8 = _accel("accel-reuse-uint8", "#7570b3", order=83, options={"reuse": True, "uint8_pixels": True})
ACCEL_NO_GRAPH = _accel(
    "accel-no-graph",
    "#80cfb9",
    order=80,
    joins=lambda suite, case: suite == "generate" and graphs_for(case.device.type) is not None,
    options={"skip": ["decode_graph"]},
)
