"""PEFT's LoRA layers, and what is trusted in PEFT."""

from accel._internal import declare_dependencies
from accel.patches.libraries import BLIND_TO_SHAPES, TOKEN_BY_TOKEN, named
from accel.patches.peft import lora
from accel.plugin import trust

PATCHES = lora.PATCHES

declare_dependencies("peft", "bitsandbytes")
trust("peft:make_inputs_require_grad", under=["replay", *BLIND_TO_SHAPES])
trust("peft:_adapter_names_pre_forward_hook", under=[], cause="unsupported")  # no hook of the user's
# Each of these adds a fixed linear map of a token, or scales it.
trust(
    *named("peft.tuners.lora.layer", "Linear Embedding Conv3d ParamWrapper"),
    *named("peft.tuners.lora.dora", "DoraLinearLayer DoraEmbeddingLayer DoraConv3dLayer"),
    *named("peft.tuners.lora.variants", "DoraLinearVariant DoraEmbeddingVariant DoraConv3dVariant"),
    "peft.tuners.lora.bnb:Linear4bit",
    "peft.tuners.adalora.layer:SVDLinear",
    "peft.tuners.ia3.layer:Linear",
    "peft.tuners.loha.layer:Linear",
    "peft.tuners.lokr.layer:Linear",
    "peft.tuners.trainable_tokens.layer:TrainableTokensLayer",
    "peft.utils.other:TrainableTokensWrapper",
    under=TOKEN_BY_TOKEN,
)
# The loss goes around this one too, once it has seen which copy of the head it calls.
trust("peft.utils.other:ModulesToSaveWrapper", under=["bypass", *TOKEN_BY_TOKEN])
