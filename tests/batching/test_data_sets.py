"""Samples and lengths as datasets, pandas, Arrow and NumPy hand them over."""

import numpy
import pytest
import torch
from media import padded, sample, thinker

from accel._models import tiny_model
from accel._models._building import new_config
from accel.batching import TokenBudgetSampler, pack, position_ids

CONFIG = new_config(tiny_model.describe())
SAMPLES = [sample(("text", 2), ("image", 2, 4)), sample(("text", 3)), sample(("video", 2, 2, 2), ("text", 1))]


def records(samples):
    keys = dict.fromkeys(key for each in samples for key in each)
    return [{key: each[key].tolist() if key in each else None for key in keys} for each in samples]


def frame(samples, file, **options):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    pandas.DataFrame(records(samples)).to_parquet(file)
    return pandas.read_parquet(file, **options)


def data_set(samples):
    return pytest.importorskip("datasets").Dataset.from_list(records(samples))


def arrays(samples, convert):
    return [{key: convert(value.numpy()) for key, value in each.items()} for each in samples]


FORMS = {
    "DataFrame": frame,
    "DataFrame on Arrow": lambda samples, file: frame(samples, file, dtype_backend="pyarrow"),
    "records of Parquet": lambda samples, file: frame(samples, file).to_dict("records"),
    "rows of a DataFrame": lambda samples, file: [row for _, row in frame(samples, file).iterrows()],
    "NaN in the gaps": lambda samples, _: pytest.importorskip("pandas").DataFrame(arrays(samples, numpy.array)),
    "Arrow table": lambda samples, _: pytest.importorskip("pyarrow").Table.from_pylist(records(samples)),
    "Dataset": lambda samples, _: data_set(samples),
    "Dataset of arrays": lambda samples, _: data_set(samples).with_format("numpy"),
    "Dataset of tensors": lambda samples, _: data_set(samples).with_format("torch"),
    "doubles": lambda samples, _: arrays(samples, numpy.float64),
    "reversed": lambda samples, _: arrays(samples, lambda array: numpy.flip(numpy.flip(array).copy())),
    "read-only": lambda samples, _: arrays(samples, lambda array: numpy.broadcast_to(array, array.shape)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_stored_data_set_packs_as_the_processors_output_does(tmp_path, form):
    stored = FORMS[form](SAMPLES, tmp_path / "data.parquet")
    torch.testing.assert_close(pack(stored, CONFIG), pack(SAMPLES, CONFIG), rtol=0, atol=0)


def test_audio_from_parquet(tmp_path):
    config, samples = thinker().config, [sample(("clip", (2, 2, 2, 1 / 3), 20)), sample(("text", 2))]
    found, expected = pack(frame(samples, tmp_path / "data.parquet"), config), pack(samples, config)
    found["feature_attention_mask"] = found["feature_attention_mask"].int()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="in sample 0, video_second_per_grid must be times in seconds"):
        pack([samples[0] | {"video_second_per_grid": [numpy.nan]}], config)


def test_position_ids_of_a_stored_batch(tmp_path):
    batch = padded(SAMPLES, "left")
    stored = frame([batch], tmp_path / "data.parquet").iloc[0]
    assert torch.equal(position_ids(CONFIG, stored), position_ids(CONFIG, batch))


def test_every_mark_of_an_empty_cell():
    for gap in (numpy.nan, numpy.float32("nan"), torch.tensor(torch.nan), pytest.importorskip("pandas").NA):
        one = {"input_ids": [1, 2]} | dict.fromkeys(["labels", "attention_mask", "pixel_values", "image_grid_thw"], gap)
        assert list(pack([one], CONFIG)) == ["input_ids", "position_ids", "use_cache"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("position_ids", pack([{"input_ids": [1, 2]}] * 2, CONFIG)["position_ids"]),
        ("position_ids", [0, 1, 2, 0]),
        ("cu_seq_lens_q", [0, 2, 4]),
        ("seq_lengths", [2, 2]),
        ("attention_mask", [1, 1, 2, 2]),
    ],
)
def test_a_packed_row_is_not_taken_for_one_sample(key, value):
    with pytest.raises(ValueError, match=f"sample 0 is already packed, judging by its {key}"):
        pack([{"input_ids": [1, 2, 3, 4], key: value}], CONFIG)


def test_one_sample_may_bring_its_positions():
    once = pack(SAMPLES[:1], CONFIG)
    torch.testing.assert_close(pack([once], CONFIG), once)
    left_padded = {"input_ids": [9, 9, 1, 2], "attention_mask": [0, 0, 1, 1], "position_ids": [0, 0, 0, 1]}
    assert pack([left_padded | {"seq_lengths": [2]}], CONFIG)["input_ids"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": "[1, 2]"}, "in sample 1, input_ids must be numbers"),
        ({"input_ids": [[1, 2], [3]]}, "in sample 1, input_ids must be numbers"),
        ({"input_ids": [1.5] * 6}, "in sample 1, input_ids must be whole numbers, and has 1.5"),
        ({"input_ids": [-100] * 6}, "sample 1 has -100 in its input_ids"),
        ({"input_ids": [10**30] * 6}, "in sample 1, input_ids must be numbers"),
        ({"labels": [None] * 6}, "in sample 1, labels must be numbers"),
        ({"labels": [numpy.nan] * 6}, "in sample 1, labels must be whole numbers, and has nan"),
        ({"image_grid_thw": [2, 4]}, "in sample 1, image_grid_thw must be rows of frames, height and width"),
        ({"image_grid_thw": [[1, -2, -4]]}, r"in sample 1, image_grid_thw has \[1, -2, -4\]"),
        (
            {"video_grid_thw": [[1, 2**32, 2**32]]},
            "in sample 1, video_grid_thw has .*, which is not a possible video grid",
        ),
        ({"pixel_values": "cat.png"}, "in sample 1, pixel_values must be numbers"),
        (
            {"pixel_values": torch.zeros(8, 5)},
            r"pixel_values differ in shape: \[96\] in sample 0 and \[5\] in sample 1",
        ),
    ],
)
def test_a_bad_value_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        pack([SAMPLES[0], SAMPLES[0] | change], CONFIG)


def test_lengths_from_any_column():
    pandas, pyarrow, datasets = map(pytest.importorskip, ["pandas", "pyarrow", "datasets"])
    lengths = [60, 30, 70, 40]
    stored = datasets.Dataset.from_dict({"length": lengths})
    columns = [stored.with_format(kind)["length"] for kind in (None, "numpy", "torch", "arrow")]
    columns += [pandas.Series(lengths, [7, 3, 1, 0], dtype) for dtype in ("int16", "Int64", "float64", "object")]
    for column in [*columns, pyarrow.array(lengths), iter(lengths)]:
        assert list(TokenBudgetSampler(column, 100)) == list(TokenBudgetSampler(lengths, 100))
