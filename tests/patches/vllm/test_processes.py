"""Engines in processes of their own, as users start them."""

import base64
import io
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

import pytest
from PIL import Image

import rollout
from helpers import run_python
from rigs.vllm_cpu import loopback_port

pytestmark = pytest.mark.rig("vllm")
EAGER_OPS = {"rms_norm", "add_rms_norm", "swiglu", "rotary_qk", "norm_rotary_qk", "add_layer_norm"}
COMPILED = {"mode": 3, "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return rollout.save_checkpoint(tmp_path_factory.mktemp("tiny"))


def engine(checkpoint, first, options=(), **environment):
    """Runs `first`, and then requires stock's answers of a new engine. Returns its workers' statuses, and its log."""
    code = f"""
        import json, accel, rollout
        {first}
        llm = rollout.start({checkpoint!r}, **{dict(options)!r})
        answers = rollout.from_vllm(llm)
        print("RESULT", json.dumps([answers, llm.collective_rpc("accel_status") if {bool(first)} else []]))
    """
    out, err = run_python(code, **environment)
    answers, statuses = json.loads(out.partition("RESULT ")[2].splitlines()[0])
    rollout.assert_same(answers, rollout.from_transformers(checkpoint))
    return statuses, out + err


def ops_served(status):
    return {kernel["op"] for kernel in status["kernels"] if kernel["calls"]}


def fallbacks_in(status, name):
    return {(each["cause"], each["subject"]) for each in status["fallbacks"] if each["name"] == name}


def test_a_spawned_worker_gets_the_same_options(checkpoint):
    (status,), _ = engine(checkpoint, "accel.patch_all(skip=iter(['vllm_mlp']), strict=True)")
    assert ops_served(status) == EAGER_OPS - {"swiglu"}
    skipped = [p for p in status["patches"] if p["state"] == "skipped" and p["name"].startswith("vllm")]
    assert [(p["name"], p["cause"]) for p in skipped] == [("vllm_mlp", "switched off")]


@pytest.mark.on_demand
def test_vllm_serve(checkpoint, tmp_path):
    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    image, file, port = Image.fromarray(rollout.REQUESTS[0][1]["image"][0]), io.BytesIO(), loopback_port()
    image.save(file, "png")
    image_url = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    config = tmp_path / "options.yaml"
    config.write_text(json.dumps(rollout.OPTIONS | {"enforce_eager": True, "host": "127.0.0.1", "port": port}))
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", checkpoint, "--config", config]
    environment = os.environ | {"ACCEL_VLLM": " Auto", "VLLM_SERVER_DEV_MODE": "1"}
    server = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        text = f"<|im_start|>user\n{rollout.IMAGE}<|im_end|>\n<|im_start|>assistant\n"
        (expected,) = rollout.from_transformers(checkpoint, [(text, {"image": [image]})])
        deadline, options = time.monotonic() + 400, {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        while True:
            try:
                messages = [{"role": "user", "content": [image_url]}]
                reply = post("v1/chat/completions", messages=messages, max_tokens=rollout.STEPS, **options)
                break
            except urllib.error.URLError as error:
                starting = isinstance(error.reason, ConnectionRefusedError) and server.poll() is None
                if not starting or time.monotonic() > deadline:
                    raise
                time.sleep(1)
        assert reply["choices"][0]["token_ids"] == [token for token, _ in expected]
        (status,) = post("collective_rpc", method="accel_status")["results"]
        assert ops_served(status) == EAGER_OPS
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.on_demand
def test_two_pipeline_stages(tmp_path):
    checkpoint, config = rollout.save_checkpoint(tmp_path), json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["architectures"] = ["Qwen3ForCausalLM"]  # or stock 0.23 refuses to split the model
    (tmp_path / "config.json").write_text(json.dumps(config))
    statuses, _ = engine(checkpoint, "accel.patch_all(strict=True)", {"pipeline_parallel_size": 2})
    assert ["norm_rotary_qk" in ops_served(status) for status in statuses] == [True, True]


@pytest.mark.on_demand
def test_a_warm_compile_cache_follows_the_patches(checkpoint, tmp_path):
    """Stock, patched and forced each get a graph of their own, which they then load and do not trace again."""
    inductor = not rollout.is_vllm_0_23()  # whose torch fails to compile the stock model for a CPU
    compiled = COMPILED | {"backend": "inductor" if inductor else "eager"}

    def run(first, mode=""):
        options = {"enforce_eager": False, "compilation_config": compiled}
        variables = {"VLLM_CACHE_ROOT": tmp_path, "VLLM_ENABLE_V1_MULTIPROCESSING": 0, "ACCEL_VLLM": mode}
        statuses, log = engine(checkpoint, first, options, **variables)
        graphs = sorted(tmp_path.rglob("computation_graph.py"), key=lambda path: path.stat().st_mtime)
        assert "unable to save" not in log
        return statuses and statuses[0], [path.read_text() for path in graphs], "Directly load AOT" in log

    def gathers(graph):
        return graph.count("cos_sin_cache_[")

    _, (stock,), _ = run("")
    status, (_, patched), _ = run("accel.patch_all(strict=True)")
    assert gathers(patched) * 2 == gathers(stock) > 0
    assert ("ops.accel" in patched) == ("rms_norm" in ops_served(status)) == (not inductor)
    assert fallbacks_in(status, "RMSNorm") == ({("no gain", "Inductor")} if inductor else set())
    assert "add_layer_norm" in ops_served(status)  # the tower stays eager
    _, (*_, forced), _ = run("pass", "force")
    assert "ops.accel.rms_norm" in forced

    status, graphs, loaded = run("pass", "force")
    assert (len(graphs), loaded) == (3, inductor)
    assert ops_served(status) >= {"add_rms_norm", "swiglu", "norm_rotary_qk"}
    _, graphs, loaded = run("")
    assert (len(graphs), loaded) == (3, inductor)


@pytest.mark.on_demand
def test_a_tower_that_vllm_compiles_is_left_to_it(checkpoint):
    if rollout.is_vllm_0_23():
        pytest.skip("it never compiles this tower")
    options = {
        "enforce_eager": False,
        "compilation_config": COMPILED | {"backend": "eager", "compile_mm_encoder": True},
    }
    (status,), _ = engine(checkpoint, "accel.patch_all(strict=True)", options, VLLM_ENABLE_V1_MULTIPROCESSING=0)
    assert "add_layer_norm" not in ops_served(status)
    assert fallbacks_in(status, "vllm_vision") == {("no gain", "the compiler")}
