"""What accel knows of models: the families, the released sizes, mRoPE, and tiny models for checks."""

from accel._models._released import RELEASED

__all__ = ["RELEASED"]
