"""Stock and accel with speculation. The case has the arguments of `generate` that ask for it."""

from accel.benchmarks.runner.implementation import Implementation

STOCK_DRAFTS = Implementation(
    "stock-drafts", "#bfbfbf", order=15, is_traceable=False, help="Stock with speculative decoding."
)
ACCEL_DRAFTS = Implementation(
    "accel-drafts",
    "#e69f00",
    order=90,
    is_accel=True,
    is_traceable=False,
    help="accel with speculative decoding.",
)
