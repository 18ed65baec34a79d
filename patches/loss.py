from accel.patches.families import Splicer

SPLICERS: list[Splicer] = []
FUSED_SPLICERS: list[Splicer] = []
