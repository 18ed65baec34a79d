"""The parts that other libraries replace, and how one of their functions is declared to stand for one."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from accel._internal import FAMILIES, POLICIES, Family, Policy, helpers_of, know, locate, require_known
from accel.patches.libraries import TOKEN_BY_TOKEN
from accel.patches.transformers.watching import if_possible
from accel.plugin import Patch, Refusal, splice


@dataclass(frozen=True)
class Part:
    places: list[str]
    """The stock functions, in all families."""
    policies: Collection[Policy]
    patch: str = ""
    """The one that splices them."""


def _forwards(part: str, families: Iterable[Family] = FAMILIES) -> list[str]:
    having = [family for family in families if part in family.parts]
    return [f"{family.module}:{name}.forward" for family in having for name in family.names(part)]


def _functions(name: str, families: Iterable[Family] = FAMILIES) -> list[str]:
    return [f"{family.module}:{name}" for family in families]


_PLAIN = [family for family in FAMILIES if not family.zero_centred]
_ZERO_CENTRED = [family for family in FAMILIES if family.model_type.startswith("qwen3_5")]  # Qwen4's norms have groups

NORM = Part(_forwards("norm", _PLAIN), POLICIES, "text_norm")
ZERO_CENTRED_NORM = Part(_forwards("norm", _ZERO_CENTRED), POLICIES, "text_norm")
LAYER_NORM = Part(["torch.nn.modules.normalization:LayerNorm.forward"], POLICIES)
ROTARY = Part(_functions("apply_rotary_pos_emb", _PLAIN), POLICIES, "text_rotary")
PARTIAL_ROTARY = Part(_functions("apply_rotary_pos_emb", _ZERO_CENTRED), POLICIES, "text_rotary")
# No fusion goes around these, so it does not matter that they may ignore a setting such as `act_fn`.
MULTIMODAL_ROTARY = Part(_functions("apply_multimodal_rotary_pos_emb"), TOKEN_BY_TOKEN)
VISION_ROTARY = Part(_functions("apply_rotary_pos_emb_vision"), TOKEN_BY_TOKEN, "vision_rotary")
GATED_NORM = Part(_forwards("gated_norm"), TOKEN_BY_TOKEN, "text_norm")
_GATED_TOWERS = [family for family in FAMILIES if "vision_mlp" in family.patches]
MLP = Part([*_forwards("mlp"), *_forwards("vision_mlp", _GATED_TOWERS)], TOKEN_BY_TOKEN, "text_mlp")
EXPERTS = Part(_forwards("experts"), TOKEN_BY_TOKEN, "experts")
MOE_BLOCK = Part(_forwards("moe_block"), TOKEN_BY_TOKEN, "experts")


@dataclass(frozen=True)
class Theirs:
    """A function of theirs, in its loaded module."""

    module: Any
    path: str
    fingerprint: Collection[str]
    helpers: Collection[str]

    @property
    def parameters(self) -> tuple[str, ...]:
        return locate(self.module, self.path).__code__.co_varnames

    def splice(self, **settings: Any) -> None:
        """As `accel.plugin.splice`. What the function calls in its own file must be known too."""
        callees = helpers_of(locate(self.module, self.path))
        for owner, name in callees:
            require_known(getattr(owner, name), self.helpers)
        splice(self.module, self.path, fingerprint=self.fingerprint, also_skips=callees, **settings)


def known(
    module: str,
    path: str,
    fingerprint: Collection[str],
    part: Part,
    fuse: Callable[[Theirs], None] | None = None,
    *,
    helpers: Collection[str] = (),
    refuses: Callable[[Any], Refusal | None] | None = None,
) -> list[Patch]:
    """Enters the function in the table, and returns the patch that fuses it, if there is one."""
    know(f"{module}:{path}", fingerprint, stands_for=part.places, under=part.policies, helpers=helpers, refuses=refuses)
    if fuse is None:
        return []

    def apply(loaded: ModuleType) -> None:
        fuse(Theirs(loaded, path, fingerprint, helpers))

    # An unknown release may be imported and never used. Where a model does use it, the model's own patches say so.
    return [Patch(part.patch, module, partial(if_possible, apply))]
