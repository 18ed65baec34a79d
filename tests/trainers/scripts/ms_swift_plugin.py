"""For `--external_plugins`: fits ms-swift to the tiny checkpoint, and writes down the rows that go through the head."""

import atexit
import json
from pathlib import Path

from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLCausalLMOutputWithPast as Output

from accel._loss._factors import Factors
from accel._models.tiny_model import VIDEO
from accel.benchmarks.suites.trainers.ms_swift import use_tiny_token_ids

use_tiny_token_ids()
rows = {"fused": 0, "stock": 0}
logits, post_init = Factors.logits, Output.__post_init__


def count_fused(factors):
    rows["fused"] += len(factors.hidden)
    return logits(factors)


def count_stock(output):
    is_sampling = output.past_key_values is not None
    if output.logits is not None and output.logits.shape[-1] > VIDEO and not is_sampling:
        rows["stock"] += output.logits.shape[:-1].numel()
    post_init(output)


Factors.logits, Output.__post_init__ = count_fused, count_stock
atexit.register(lambda: Path("rows.json").write_text(json.dumps(rows)))
