"""`accel convert-experts`, on checkpoints that transformers wrote and has to read."""

import json
import os
import resource
import signal

import pytest
import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file

from accel._cli import checkpoint_files, main
from accel._models import tiny_model
from accel._models._building import new_model, transformers_release
from helpers import run_python, start_python

PREFIX = "model.language_model.layers.1.mlp."
INDEX = "model.safetensors.index.json"


def convert(*arguments):
    assert main(["convert-experts", *map(str, arguments)]) == 0


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def read(folder):
    """Every tensor, after a check of the index."""
    shards = {file.name: load_file(file) for file in folder.glob("model*.safetensors")}
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    assert (folder / INDEX).exists() == (len(shards) > 1)
    if len(shards) > 1:
        index = json.loads((folder / INDEX).read_text())
        assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
        assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    return tensors


def bits(tensors):
    return {name: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()}


def write(folder, tensors, shards=1, model_type="qwen3_vl_moe"):
    """The tensors are dealt out in turn, so that each expert straddles shards."""
    folder.mkdir(exist_ok=True)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] * len(tensors)
    places = dict(zip(tensors, files if shards > 1 else ["model.safetensors"] * len(tensors), strict=False))
    for file in set(places.values()):
        part = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if places[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def layer(prefix=PREFIX, count=12, width=4, hidden=6, dtype=torch.bfloat16):
    """Random bits, so NaNs of every kind too. Expert 10 sorts before expert 2."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    shapes = {f"experts.{n}.{name}.weight": shape for n in range(count) for name, shape in shapes.items()}
    shapes |= {"gate.weight": (count, hidden), "shared_expert.up_proj.weight": (width, hidden)}
    return {
        prefix + name: torch.randint(256, (rows, columns * dtype.itemsize), generator=generator).byte().view(dtype)
        for name, (rows, columns) in shapes.items()
    }


def stacks(gate_up, down):
    return {f"{PREFIX}experts.gate_up_proj": torch.randn(gate_up), f"{PREFIX}experts.down_proj": torch.randn(down)}


@pytest.mark.parametrize("width", [48, 64, 128], ids=["oblong", "square gate_up", "square down"])
def test_qwen3_vl_loads_the_right_experts(tmp_path, width):
    description = tiny_model.describe("qwen3_vl_moe")
    description["text_config"]["moe_intermediate_size"] = width
    model, experts = new_model(description), layer(count=4, width=width, hidden=128)
    experts = {name: torch.randn(t.shape) for name, t in experts.items() if ".experts." in name}
    write(tmp_path / "src", {k: v for k, v in model.state_dict().items() if ".experts." not in k} | experts, shards=3)
    model.config.save_pretrained(tmp_path / "src")
    old = transformers_release() < (5, 0)
    convert(tmp_path / "src", tmp_path / "dst", *["--to=stacked-in-out"] * (old and width != 48))

    loaded = type(model).from_pretrained(tmp_path / "dst").get_submodule(f"{PREFIX}experts")
    gate_up, down = (stack.mT if old else stack for stack in (loaded.gate_up_proj, loaded.down_proj))
    for n in range(4):
        for name, matrix in {"gate": gate_up[n, :width], "up": gate_up[n, width:], "down": down[n]}.items():
            assert torch.equal(matrix, experts[f"{PREFIX}experts.{n}.{name}_proj.weight"])


def experts_in(folder):
    """By layer and name, since transformers gives Omni's another prefix in each layout."""
    return {name.partition("layers.")[2]: data for name, data in bits(read(folder)).items() if ".experts." in name}


def sibling(name):
    text = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
    text |= {"num_key_value_heads": 2, "num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    towers = {"vision_config": tiny_model.describe()["vision_config"]} if name.endswith("Generation") else {}
    if "Omni" in name:
        towers["audio_config"] = {"encoder_layers": 1, "d_model": 40, "encoder_ffn_dim": 8, "downsample_hidden_size": 2}
    kind = getattr(transformers, name)
    return kind(kind.config_class(**({"text_config": text, **towers} if towers else text)))


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3MoeForCausalLM",
        pytest.param("Qwen3OmniMoeThinkerForConditionalGeneration", marks=pytest.mark.on_demand),
        pytest.param("Qwen3_5MoeForConditionalGeneration", marks=pytest.mark.on_demand),
    ],
)
def test_transformers_own_conversion_agrees_in_both_directions(tmp_path, name):
    if transformers_release() < (5, 3):
        pytest.skip("this release does not save both layouts")
    model = sibling(name)
    model.save_pretrained(tmp_path / "apart", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    for source, expected in [("apart", "stacked"), ("stacked", "apart")]:
        convert(tmp_path / source, tmp_path / f"from-{source}")
        assert experts_in(tmp_path / f"from-{source}") == experts_in(tmp_path / expected)
        assert bits(type(model).from_pretrained(tmp_path / f"from-{source}").state_dict()) == bits(model.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("shards", "hidden"), [(1, 6), (5, 8), (2, 4)])
@pytest.mark.parametrize("layout", ["stacked-in-out", "stacked-out-in"])
def test_round_trips_are_bit_exact(tmp_path, layout, shards, hidden, dtype):
    tensors = layer("thinker.model.layers.0.mlp.", hidden=hidden, dtype=dtype) | {"step": torch.tensor(3)}
    tensors |= layer("talker.model.layers.0.mlp.", count=3, width=2, dtype=dtype)
    before = contents(write(tmp_path / "0", tensors, shards))
    convert(tmp_path / "0", tmp_path / "1", "--to", layout)
    convert(tmp_path / "1", tmp_path / "2")
    convert(tmp_path / "2", tmp_path / "3")
    assert bits(read(tmp_path / "2")) == bits(tensors)
    assert bits(read(tmp_path / "3")) == bits(read(tmp_path / "1"))
    down = read(tmp_path / "1")["talker.model.layers.0.mlp.experts.down_proj"]
    assert down.shape == ((3, 2, 6) if layout == "stacked-in-out" else (3, 6, 2))
    assert contents(tmp_path / "0") == before


def test_one_file_turned_the_other_way(tmp_path):
    tensors = stacks((3, 8, 8), (3, 8, 4))
    save_file(tensors, tmp_path / "a.safetensors")
    convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--from=stacked-out-in", "--to=stacked-in-out")
    assert bits(load_file(tmp_path / "b.safetensors")) == bits({name: t.mT for name, t in tensors.items()})


def test_a_prediction_layer_in_another_layout_joins_the_rest(tmp_path):
    main_layer = stacks((12, 8, 6), (12, 6, 4))
    convert(write(tmp_path / "a", main_layer | layer("mtp.layers.0.mlp.")), tmp_path / "b", "--to=stacked")
    result = read(tmp_path / "b")
    assert result["mtp.layers.0.mlp.experts.down_proj"].shape == (12, 6, 4)
    assert bits(main_layer).items() <= bits(result).items()


def test_a_hub_snapshot_becomes_plain_files(tmp_path, capsys):
    blobs, snapshot = write(tmp_path / "blobs", layer(), shards=2), tmp_path / "snapshots/abc"
    (blobs / INDEX).write_text((blobs / INDEX).read_text(), encoding="utf-8-sig")
    for folder in ("templates", ".git"):
        (blobs / folder).mkdir()
        (blobs / folder / "chat é.jinja").write_text("text")
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    convert(snapshot, tmp_path / "new/dst")
    files = [file for file in (tmp_path / "new").rglob("*") if file.is_file()]
    assert {file.lstat().st_mode for file in files} == {(blobs / "config.json").stat().st_mode}
    others = {name: data for name, data in contents(tmp_path / "new/dst").items() if "safetensors" not in name}
    assert others == {"config.json": (blobs / "config.json").read_bytes(), "templates/chat é.jinja": b"text"}
    assert read(tmp_path / "new/dst")[f"{PREFIX}experts.gate_up_proj"].shape == (12, 6, 8)
    assert "Writing shard 2 of" in capsys.readouterr().err


def refusal(tmp_path, capsys, *arguments):
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    assert main(["convert-experts", *map(str, arguments or (tmp_path / "src", tmp_path / "dst"))]) == 2
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
    return capsys.readouterr().err


def without(text):
    return {name: tensor for name, tensor in layer().items() if text not in name}


BAD_TENSORS = {
    f"missing: {PREFIX}experts.7.up_proj.weight": without(".7.up"),
    f"missing: {PREFIX}experts.11.gate_proj.weight": without(".11."),
    f"experts of the router {PREFIX}gate.weight are missing": without(".experts.") | layer("other.mlp."),
    "experts.2.down_proj.weight is not one of the layer's 2": layer(count=3) | layer(count=2),
    "weight_scale_inv is not a plain": layer() | {f"{PREFIX}experts.0.up_proj.weight_scale_inv": torch.ones(1, 1)},
    "down_proj_scale_inv is not a plain": {f"{PREFIX}experts.down_proj_scale_inv": torch.ones(1, 1, 1)},
    "experts.3.up_proj.weight is F32 [4, 6]": layer() | {f"{PREFIX}experts.3.up_proj.weight": torch.ones(4, 6)},
    "both stacked and per-expert": layer() | stacks((12, 8, 6), (12, 6, 4)),
    "Choose one for all with --to": layer("mtp.mlp.") | stacks((12, 8, 6), (12, 6, 4)),
    "pass --from stacked-in-out": stacks((3, 8, 8), (3, 4, 8)),
    "pass --from stacked-out-in": stacks((3, 8, 4), (3, 4, 4)),
    "down_proj is F32 [3, 4, 6]": stacks((3, 8, 6), (3, 4, 6)),
    "has no experts": {"weight": torch.ones(1)},
    f"missing: {PREFIX}experts.12.gate_proj.weight": layer() | {f"{PREFIX}gate.weight": torch.ones(10**12, 0)},
    f"missing: {PREFIX}experts.2.gate_proj.weight": {
        name.replace(".2.", f".{10**12}."): tensor for name, tensor in layer(count=3).items() if ".experts." in name
    },
    r"experts.\x1b[2J is not a plain": layer() | {f"{PREFIX}experts.\x1b[2J": torch.ones(1)},
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_bad_experts_are_named(tmp_path, capsys, message):
    write(tmp_path / "src", BAD_TENSORS[message])
    assert message in refusal(tmp_path, capsys)


BAD_FILES = {
    "00002.safetensors: No such file": lambda shard: shard.unlink(),
    "is truncated": lambda shard: shard.write_bytes(shard.read_bytes()[:-1]),
    "git lfs pull": lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "is in none of the shards": lambda shard: save_file({}, shard),
    "Remove the outdated one": lambda shard: shard.with_name("model.safetensors").touch(),
    "has no weight_map": lambda shard: shard.with_name(INDEX).write_text('{"metadata": {}}'),
    "not one complete set": lambda shard: (shard.unlink(), shard.with_name(INDEX).unlink()),
    "is a broken link": lambda shard: shard.with_name("vocab.json").symlink_to("absent"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_are_named(tmp_path, capsys, message):
    BAD_FILES[message](write(tmp_path / "src", layer(), shards=2) / "model-00002-of-00002.safetensors")
    assert message in refusal(tmp_path, capsys)


@pytest.mark.parametrize("is_on_disk", [True, False])
def test_an_index_that_has_lost_a_shard(tmp_path, capsys, is_on_disk):
    folder, first, second = tmp_path / "src", *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    folder.mkdir()
    save_file(layer(), folder / first)
    if is_on_disk:
        save_file(layer("other.mlp."), folder / second)
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(layer(), first)}))
    assert (f"does not list the shard {second}" if is_on_disk else "lists only 1 of the 2 shards") in refusal(
        tmp_path, capsys
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metadata": "text"}, "is not a JSON object"),
        ({"metadata": [1]}, "is not a JSON object"),
        ({"weight_map": {"a": "../model.safetensors"}}, "which is outside the checkpoint's folder"),
        ({"weight_map": {"a": "a\0b"}}, r"src/a\x00b: embedded null"),
    ],
)
def test_a_damaged_index(tmp_path, capsys, change, message):
    index = write(tmp_path / "src", layer(), shards=2) / INDEX
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    assert message in refusal(tmp_path, capsys)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_experts": 13.0}, f"missing: {PREFIX}experts.12."),
        ({"num_experts": 10**7}, f"missing: {PREFIX}experts.12."),
        ({"num_experts": 10**9}, "config.json is damaged: the config's num_experts must be a whole number"),
        ({"text_config": {"num_local_experts": "13"}}, "num_local_experts must be a whole number"),
        ({"text_config": "text"}, "text_config is not a JSON object"),
    ],
)
def test_the_configs_count_holds_where_there_is_no_router(tmp_path, capsys, config, message):
    (write(tmp_path / "src", without("mlp.gate.")) / "config.json").write_text(json.dumps(config))
    assert message in refusal(tmp_path, capsys)


def test_a_header_is_parsed_a_few_times_however_many_tensors_it_lists(tmp_path, monkeypatch):
    save_file(layer(count=64), tmp_path / "0.safetensors")
    opened, safe_open = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda file, kind: opened.append(file.stem) or safe_open(file, kind))
    for n in (0, 1):
        convert(tmp_path / f"{n}.safetensors", tmp_path / f"{n + 1}.safetensors")
    assert set(opened) == {"0", "1"}
    assert len(opened) < 20  # for 192 tensors, each way


def test_a_files_name_stays_text_in_the_terminal(tmp_path, capsys):
    (write(tmp_path / "src", layer()) / "\x1b[2J").touch()
    convert(tmp_path / "src", tmp_path / "dst")
    assert r"Copying \x1b[2J" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("src empty", "empty exists"),
        ("src dangling", "dangling exists"),
        ("src src/new", "is inside src"),
        ("src link/deep/new", "is inside src"),
        ("absent dst", "absent does not exist"),
        ("empty dst", "has no safetensors files"),
        ("src/model-00001-of-00002.safetensors dst", "Pass the checkpoint's folder"),
        ("src dst --to per-expert", "are per-expert already"),
        ("src dst --from stacked-in-out", "--from is for stacked"),
    ],
)
def test_bad_arguments(tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "src", layer(), shards=2)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("src")
    (tmp_path / "dangling").symlink_to("absent")
    assert message in refusal(tmp_path, capsys, *arguments.split())


def test_a_failed_write_leaves_nothing(tmp_path, capsys):
    write(tmp_path / "src", layer())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # the kernel refuses, as on a full disk
    try:
        message = refusal(tmp_path, capsys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "dst was not written" in message


def test_a_termination_leaves_nothing(tmp_path, monkeypatch):
    write(tmp_path / "src", layer())
    monkeypatch.setattr(checkpoint_files.shutil, "copyfile", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    assert main(["convert-experts", str(tmp_path / "src"), str(tmp_path / "dst")]) == 130
    assert list(tmp_path.iterdir()) == [tmp_path / "src"]


@pytest.mark.on_demand
def test_a_second_run_is_refused_while_the_first_lives_and_tidies_up_after_its_kill(tmp_path, capsys):
    arguments = ["convert-experts", str(write(tmp_path / "src", layer(), shards=2)), str(tmp_path / "dst")]
    first = start_python(f"""
        import shutil, time
        from accel._cli import main
        shutil.copyfile = lambda *_: (print("halfway", flush=True), time.sleep(600))
        main({arguments})
    """)
    try:
        assert first.stdout.readline() == "halfway\n"
        assert "another process is writing" in refusal(tmp_path, capsys)
    finally:
        first.kill()
        first.communicate()
    assert not (tmp_path / "dst").exists()
    assert main(arguments) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dst", "src"]


@pytest.mark.on_demand
def test_memory_is_about_one_shard(tmp_path):
    one = layer("", count=8, width=256, hidden=1024)  # 12.6 MB
    write(tmp_path / "0", {f"layers.{n}.mlp.{name}": t for n in range(32) for name, t in one.items()}, shards=8)
    out, _ = run_python(f"""
        import pathlib, re, safetensors.torch
        from accel._cli import main
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
        before = peak()
        assert [main(["convert-experts", f"{tmp_path}/{{n}}", f"{tmp_path}/{{n + 1}}"]) for n in (0, 1)] == [0, 0]
        print(peak() - before)
    """)
    shard = (tmp_path / "0/model-00001-of-00008.safetensors").stat().st_size
    assert int(out.split()[-1]) < 2.5 * shard
