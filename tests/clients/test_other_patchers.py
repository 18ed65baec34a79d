"""Other libraries' code beside ours. test_npu_patches.py and test_liger.py have the replacements that accel knows."""

from accel._models import tiny_model


def test_a_replaced_reader_of_the_grids_gets_them_on_the_device(target):
    """verl replaces one on the releases that have it as a method, and makes its tensors where the grids are."""
    from accel.patches.transformers.vision import grids

    seen, on_device = [], tiny_model.batch(target.device)["image_grid_thw"]
    grids._read_and_send(seen.append, on_device)
    assert seen[0] is on_device
