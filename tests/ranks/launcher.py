"""Real gloo ranks on the loopback interface, started once for many cases. A case that hangs fails."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import traceback
import uuid

import pytest
import torch
from torch import distributed

import accel

TIMEOUT = 180  # seconds, with room to build the CPU kernels on a busy machine
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_MODELS = ["qwen3_vl", "qwen3_vl_moe", "qwen3_omni_moe"]
# Imported once, by the process that the ranks are forked from.
_SLOW_IMPORTS = ["torch.distributed.fsdp", *(f"transformers.models.{name}.modeling_{name}" for name in _MODELS)]


class Ranks:
    def __init__(self, size, folder):
        self.size, self.folder, self.processes, self.pipes = size, folder, [], []

    def run(self, function, *args, **options):
        """What `function` returns on each rank. It must be importable, so not from a test file."""
        results = {}
        try:
            if not self.processes:
                self._start()
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps((function, args, options)))
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT)
                if not ready:
                    pytest.fail(f"ranks {[*map(self.pipes.index, waiting)]} hang")
                results[ready[0]], error = pickle.loads(ready[0].recv_bytes())
                if error:
                    pytest.fail(f"on rank {self.pipes.index(ready[0])}: {error}", pytrace=False)
        except BaseException:
            self.stop()  # the others may be in a collective, so the next case starts afresh
            raise
        return [results[pipe] for pipe in self.pipes]

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        store = (self.folder / uuid.uuid4().hex).as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, store, rank, self.size), daemon=True)
            with theirs:
                process.start()
            self.pipes.append(ours)
            self.processes.append(process)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


def _serve(pipe, store, rank, size):
    # A GPU would make transformers choose NCCL.
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, CUDA_VISIBLE_DEVICES="")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store, datetime.timedelta(seconds=TIMEOUT), size, rank)
    while True:
        function, args, options = pickle.loads(pipe.recv_bytes())
        accel.reset_status()
        try:
            answer = function(*args, **options), None
        except Exception:
            answer = None, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(answer))
