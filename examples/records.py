"""Reads and checks the example's data. A chat template would print whatever it is given, a null as "None"."""

import io
import json
import reprlib

ROLES = ("system", "user", "assistant", "tool")  # Qwen's template leaves out a message of any other
PARTS = ("text", "image", "image_url", "video")


class BadData(ValueError):
    """Its message says where."""


def read(path):
    """The arguments of `apply_chat_template` for each record, by the name of its line."""
    chats = {}
    for number, line in enumerate(io.StringIO(text_of(path), newline=None), 1):
        place = f"{path}, line {number}"
        try:
            if line.strip():
                chats[place] = chat(json.loads(line))
        except json.JSONDecodeError as error:
            where = f"{error.msg}, at character {error.pos + 1}"
            raise BadData(f"{place}: the line is not one whole JSON object ({where})") from None
        except ValueError as error:
            raise BadData(f"{place}: {error}") from None
    if not chats:
        raise BadData(f"{path} has no records")
    return chats


def text_of(path):
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise BadData(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise BadData(f"{path}, line {number}: the text is not valid {error.encoding}. Save it as UTF-8") from None


def chat(record):
    record = fields(record, "a record")
    messages = record.get("messages")
    require(isinstance(messages, list), '"messages" must be a list', messages)
    for key in ("image", "images", "video", "videos"):  # the model would never see them
        require(not record.get(key), f'"{key}" must be given as parts of a message\'s content', record.get(key))
    messages = [message(each, f"message {number}") for number, each in enumerate(messages, 1)]
    if not any(each["role"] == "assistant" for each in messages):
        raise ValueError("the chat has no assistant message to learn from")
    tools = record.get("tools", [])
    require(isinstance(tools, list), '"tools" must be a list', tools)
    return {"conversation": messages} | ({"tools": [fields(tool, "a tool") for tool in tools]} if tools else {})


def message(given, name):
    given = fields(given, name)
    role, calls = given.get("role"), given.get("tool_calls", [])
    require(role in ROLES, f"the role of {name} must be one of {', '.join(ROLES)}", role)
    require(isinstance(calls, list), f"the tool calls of {name} must be a list", calls)
    for call in calls:
        call = fields(call, f"a tool call of {name}")
        function = fields(call.get("function", call), f"a tool call of {name}")
        require(
            {"name", "arguments"} <= function.keys(), f"a tool call of {name} must have a name and arguments", function
        )

    content = given.get("content", "" if calls else None)
    require(isinstance(content, str | list), f"the content of {name} must be text or a list of parts", content)
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else [part(each, name) for each in content]
    if role == "assistant" and not (calls or any(each.get("text", "").strip() for each in parts)):
        raise ValueError(f"{name} is an empty answer")
    return given | {"content": parts}


def part(given, name):
    given = fields(given, f"a part of {name}")
    kind, text = given.get("type"), given.get("text")
    require(kind in PARTS, f"the type of a part of {name} must be one of {', '.join(PARTS)}", kind)
    if kind == "text":
        require(isinstance(text, str), f"the text of {name} must be a string", text)
    else:
        require(not text, f"the text of {name} must be in a part of its own", text)
    return given


def fields(value, name):
    """Without the nulls that a table's export writes for the keys of other rows."""
    require(isinstance(value, dict), f"{name} must be an object", value)
    return {key: each for key, each in value.items() if each is not None}


def require(holds, rule, value):
    if not holds:
        raise ValueError(f"{rule}, but it is {'null or missing' if value is None else reprlib.repr(value)}")
