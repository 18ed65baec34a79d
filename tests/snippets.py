"""Runs or parses the fenced code of a page, for today's docs and for the release's."""

import re
import shlex
import subprocess
from unittest import mock

import mtp_models
import pytest
import torch
from PIL import Image

import rollout
from accel._cli import host_settings, new_parser
from accel._registry._op import OPS


def snippets(page):
    return re.findall(r"^```(\S*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def with_its_rig(page):
    needs_vllm = any("from vllm" in code for _, code in snippets(page))
    return pytest.param(page, marks=[pytest.mark.rig("vllm")] * needs_vllm, id=f"{page.parent.name}/{page.name}")


def run_snippets(page, folder):
    """Its Python, as one program, in a folder with a tiny checkpoint and two images. Returns the program's globals."""
    programs = [code for language, code in snippets(page) if language == "python"]
    if any("from vllm" in code for code in programs) and rollout.is_vllm_0_23():
        pytest.skip("it starts with the largest image, through Triton's interpreter")
    namespace = {"__name__": "__main__"}
    operators = torch.library._scoped_library("accel", "FRAGMENT")
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(OPS), operators as library:
        patch.setattr("accel._dispatch._compile._library", library)  # several pages may register the same op
        patch.chdir(folder)
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        rollout.save_checkpoint("Qwen3-VL-8B-Instruct")
        Image.radial_gradient("L").resize((96, 64)).convert("RGB").save("photo.jpg")
        Image.linear_gradient("L").resize((64, 64)).convert("RGB").save("chart.png")
        if any("Qwen3.5-9B" in code for code in programs):
            mtp_models.release(folder / "Qwen3.5-9B")
        for code in programs:
            exec(compile(code, page.name, "exec"), namespace)
    return namespace


def parse_shell(code):
    subprocess.run(["sh", "-n"], input=code, text=True, check=True)
    for command in re.findall(r"(?:^|[ /])accel ([^&#\n]+)", re.sub(r"#.*|\\\n", "", code), re.MULTILINE):
        new_parser().parse_args(shlex.split(command))
    settings = dict(re.findall(r"^export (\w+)=(\S+)", code, re.MULTILINE))
    assert [note for note in host_settings.review(settings, set()) if note.kind != "advice"] == []
