from accel.patches.families import Splicer

SPLICERS: list[Splicer] = []
