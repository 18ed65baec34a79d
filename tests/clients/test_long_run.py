"""What shows only over many steps: drift, and leaks."""

import gc

import pytest
import torch

import accel
from accel._models import tiny_model
from accel._models._released import MODEL_TYPES
from helpers import kernel_calls


def held():
    """Python's objects, the tensors among them, and the resident bytes, which show a leak in native code too."""
    gc.collect()
    objects = gc.get_objects()
    return (
        len(objects),
        sum(type(x) is torch.Tensor for x in objects),
        pytest.importorskip("psutil").Process().memory_info().rss,
    )


def train(model_type):
    """On text that can be learnt, whose length keeps changing."""
    model, prompt = tiny_model.build(model_type).train(), tiny_model.batch()
    optimizer, losses, memory = torch.optim.AdamW(model.parameters(), 3e-4, fused=True), [], []
    for step in range(200):
        text = (torch.arange(1 + step % 23) + torch.tensor([[step % 7], [step % 5]])) * 3
        tails = {"input_ids": text, "attention_mask": text * 0 + 1, "mm_token_type_ids": text * 0}
        batch = {name: torch.cat([t, tails[name]], 1) if name in tails else t for name, t in prompt.items()}
        loss = model(**batch, labels=torch.cat([torch.full((2, 18), -100), text], 1)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step in (49, 199):
            memory.append(held())
    return torch.tensor(losses), [after - before for before, after in zip(*memory, strict=True)]


@pytest.mark.on_demand
@pytest.mark.parametrize(("model_type", "fused_loss"), list(zip(MODEL_TYPES, [False, True], strict=True)))
def test_200_steps_follow_stocks_loss_curve_with_flat_memory(model_type, fused_loss):
    stock, _ = train(model_type)
    assert stock[-23:].mean() < stock[:23].mean() / 2
    accel.patch_all(strict=True, fused_loss=fused_loss)
    with kernel_calls("cpu") as calls:
        losses, (objects, tensors, resident) = train(model_type)
    print(f"largest gap {(losses / stock - 1).abs().max():.1e}; grew by {objects} objects and {resident} bytes")
    assert calls["rms_norm"] >= 200
    torch.testing.assert_close(losses, stock, rtol=1e-3, atol=0)
    assert tensors == 0
    assert objects < 150, "fewer than one for each step"
    assert resident < 16e6
