"""What examples/finetune.py makes of a user's file."""

import importlib
import json

import pytest

from accel.batching import Collator
from helpers import TESTS

pytest.importorskip("torchvision")

QUESTION = {"role": "user", "content": [{"type": "text", "text": "Où\u2028?"}]}
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "Here"}]}
GOOD = json.dumps({"messages": [QUESTION, ANSWER]}, ensure_ascii=False)
TEXT = "<|im_start|>user\nOù\u2028?<|im_end|>\n<|im_start|>assistant\nHere<|im_end|>\n"


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TESTS.parent / "examples")
        finetune = importlib.import_module("finetune")
    return finetune, *finetune.toy.model_and_processor()


@pytest.fixture
def texts_of(example, tmp_path):
    finetune, model, processor = example

    def read(content):
        (path := tmp_path / "chats.jsonl").write_bytes(content)
        chats = finetune.Chats(finetune.records.read(path), processor)
        finetune.new_sampler(chats, Collator(model.config, processor), 200, model.config)
        return [processor.decode(chats[index]["input_ids"][0]) for index in range(len(chats))]

    return read


def answering(**answer):
    return json.dumps({"messages": [QUESTION, {"role": "assistant", **answer}]})


def asking(*parts):
    return json.dumps({"messages": [{"role": "user", "content": parts}, ANSWER]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_however_the_file_was_saved(texts_of, encoding, end):
    assert texts_of(end.join([GOOD, " ", GOOD]).encode(encoding)) == [TEXT] * 2


@pytest.mark.parametrize(
    "line",
    [answering(content="Here"), answering(content=[{"type": "text", "text": "Here", "image": None}], tool_calls=None)],
    ids=["plain text", "a table's nulls"],
)
def test_other_forms_of_a_record(texts_of, line):
    assert texts_of(line.encode()) == [TEXT]


def test_a_tool_call_needs_no_content(texts_of):
    (text,) = texts_of(answering(content=None, tool_calls=[{"function": {"name": "f", "arguments": {}}}]).encode())
    assert "None" not in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (answering(content=None), "content of message 2 .* is null or missing"),
        (answering(), "content of message 2 .* is null or missing"),
        (answering(content=float("nan")), "content of message 2 .* is nan"),
        (answering(content=" "), "message 2 is an empty answer"),
        (answering(content=[{"type": "text", "text": None}]), "text of message 2 .* is null or missing"),
        (answering(content=[None]), "a part of message 2 must be an object"),
        (answering(content="Here", role="gpt"), "role of message 2 .* is 'gpt'"),
        (answering(tool_calls=[{"name": None, "arguments": {}}]), "must have a name"),
        (asking({"text": "Where?"}), "type of a part of message 1"),
        (asking({"type": "image", "image": None}), "image"),
        (asking({"type": "image", "image": "absent.png"}), "absent.png"),
        (asking({"type": "text", "text": "long" * 99}), "budget"),
        (json.dumps({"messages": [QUESTION]}), "no assistant message"),
        (json.dumps({"messages": [QUESTION, ANSWER], "images": ["cat.png"]}), '"images" must be given as parts'),
        (json.dumps({"conversations": []}), '"messages" must be a list'),
        (f"[{GOOD}]", "a record must be an object"),
        (GOOD[:-9], "not one whole JSON object"),
    ],
)
def test_a_bad_record_is_named_by_its_line(texts_of, line, message):
    with pytest.raises(ValueError, match=rf"chats\.jsonl, line 3\b.*{message}"):
        texts_of(f"{GOOD}\n\n{line}\n{GOOD}\n".encode())


@pytest.mark.parametrize(
    ("content", "message"), [(b"\n", "has no records"), (b'\n{"caf\xe9": 1}', "line 2: the text is not valid utf-8")]
)
def test_a_bad_file(texts_of, content, message):
    with pytest.raises(ValueError, match=message):
        texts_of(content)
