"""accelerate and transformers take DeepSpeed to need a GPU. After `install()`, they run it on gloo."""

import functools
import os


@functools.cache
def install():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import accelerate
    import deepspeed
    import transformers.training_args

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # for inference, and slow to build
    choose = accelerate.PartialState._prepare_backend
    accelerate.PartialState._prepare_backend = lambda self, cpu=False, *others: choose(self, True, *others)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
