"""Under `uint8_pixels`, vLLM's calls of the processor get floats, and others' in the same process get bytes."""

import pytest
import torch
from pixels.forms import TABLE

import accel
import rollout
from accel._models import tiny_inputs
from accel._pixels import encode_pixels

pytestmark = [pytest.mark.rig("vllm"), pytest.mark.on_demand]


@pytest.fixture(scope="module", params=[True, False], ids=["vLLM normalises", "the processor normalises"])
def llm(request, tmp_path_factory):
    if request.param and rollout.is_vllm_0_23():
        pytest.skip("this release does not normalise")
    options = {} if rollout.is_vllm_0_23() else {"mm_device_do_normalize": request.param}
    with rollout.in_this_process(rollout.save_checkpoint(tmp_path_factory.mktemp("tiny")), **options) as llm:
        yield llm


def test_stocks_answers(llm):
    stock, processor = rollout.from_vllm(llm), tiny_inputs.byte_level_processor(patch_size=4).image_processor
    accel.patch_all(only="uint8_pixels", uint8_pixels=True, reuse=True, strict=True)
    for _ in range(2):  # the second time, the processor's results are in the cache
        for image in rollout.REQUESTS[0][1]["image"]:
            assert processor(image, return_tensors="pt").pixel_values.dtype == torch.uint8
        assert rollout.from_vllm(llm) == stock


@pytest.mark.parametrize("frames", [1, 2], ids=["image", "video"])
def test_its_vision_encoder_takes_no_such_bytes(llm, frames):
    (tower,) = llm.apply_model(lambda model: model.visual)
    for count in (4, 12, 96):
        pixels = encode_pixels(torch.ones(count, 3, frames, 4, 4, dtype=torch.uint8), TABLE)
        with pytest.raises((RuntimeError, AssertionError, ValueError)):
            tower(pixels, grid_thw=[[1, 2, count // 2]])
