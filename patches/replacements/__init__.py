"""What verl, ms-swift and Liger put in the place of a model's parts. Their code stays, and the same patches serve it.

A library's module can go once that library leaves those parts alone.
"""

from accel.patches.replacements import liger, ms_swift, verl

PATCHES = [*verl.PATCHES, *ms_swift.PATCHES, *liger.PATCHES]
