"""Teach a tiny Qwen3-VL to read, train a DFlash draft for it with NVIDIA's Model-Optimizer, and decode with that.

pip install nvidia-modelopt accelerate
python examples/dflash.py
"""

import copy
import tempfile

import modelopt.torch.speculative as speculative
import reading
from torch.nn.functional import pad

import accel

BLOCK_SIZE = 8


def with_new_draft(model, **options):
    """A copy of the model, frozen, whose forward in training mode gives the loss of a draft."""
    layers = {"num_hidden_layers": 2, "target_layer_ids": [0, 1], "intermediate_size": 128, "initializer_range": 0.06}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = {
        "dflash_block_size": BLOCK_SIZE,
        "dflash_mask_token_id": reading.processor.tokenizer.convert_tokens_to_ids("<|im_start|>"),  # in no lesson
        "dflash_num_anchors": 6,
        "dflash_architecture_config": layers | heads,
    }
    return speculative.convert(copy.deepcopy(model), [("dflash", config | options)])


def in_whole_blocks(batch):
    """Model-Optimizer requires that."""
    extra = -batch.input_ids.shape[1] % BLOCK_SIZE
    fillers = {"input_ids": reading.PAD, "attention_mask": 0, "mm_token_type_ids": 0, "labels": -100}
    return {name: pad(t, (0, extra), value=fillers[name]) if name in fillers else t for name, t in batch.items()}


def train_draft(model, folder, steps=200):
    student = with_new_draft(model).train()
    reading.fit(student.dflash_module.parameters(), lambda batch: student(**in_whole_blocks(batch)).loss, steps, seed=1)
    student.get_exporter().export(folder)


def main():
    accel.patch_all()
    print("Training a tiny model to read digits from images")
    model = reading.teach(reading.new_model())
    print("Training the DFlash draft model")
    with tempfile.TemporaryDirectory() as folder:
        train_draft(model, folder)
        draft = accel.speculation.load_dflash(folder, model)

    reading.report(model, BLOCK_SIZE, assistant_model=draft, speculation_type="dflash")


if __name__ == "__main__":
    main()
