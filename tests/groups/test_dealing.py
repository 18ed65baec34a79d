"""The dealing of rows, apart from any trainer."""

import random

import family_models
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.patches.trainers.groups.dealing import Budget, Row, Rows, joined
from accel.patches.trainers.groups.sharing import why_no_sharing

groups = st.lists(st.tuples(st.integers(1, 50), st.lists(st.integers(0, 50), min_size=1, max_size=9)), min_size=1)


def rows_of(groups):
    rows = [Row(n, prompt, prompt + answer) for n, (prompt, answers) in enumerate(groups) for answer in answers]
    random.Random(0).shuffle(rows)
    return Rows(rows)


@settings(max_examples=50, deadline=None)
@given(groups, st.data())
def test_each_row_is_dealt_once_into_parts_of_one_size(groups, data):
    rows = rows_of(groups)
    count = data.draw(st.sampled_from([n + 1 for n in rows.all if len(rows.all) % (n + 1) == 0]))
    parts = rows.deal(rows.all, count)
    assert sorted(joined(parts)) == rows.all
    assert list(map(len, parts)) == [len(rows.all) // count] * count


@settings(max_examples=50, deadline=None)
@given(groups, st.integers(100, 400), st.sampled_from([1, 3]), st.data())
def test_any_count_from_the_fewest_keeps_the_budget(groups, tokens, factor, data):
    rows = rows_of(groups)
    budget = Budget(rows, tokens, factor * tokens)
    fewest = budget.fewest(rows.all)
    count = data.draw(st.integers(len(fewest), len(rows.all)))
    parts = budget.spread(fewest, count)
    assert (sorted(joined(parts)), len(parts)) == (rows.all, count)
    for part in parts:
        assert 0 < rows.tokens(part) - rows.shared(part) <= tokens
        assert rows.tokens(part) <= factor * tokens


def test_groups_stay_whole_and_the_work_is_even():
    draw = random.Random(0)
    rows = rows_of([(1000, [int(draw.lognormvariate(5.8, 0.6)) for _ in range(5)]) for _ in range(128)])
    parts = rows.deal(rows.all, 8)
    assert rows.shared(*parts) == rows.shared(rows.all)
    assert max(map(rows.work, parts)) < 1.02 * min(map(rows.work, parts))


def test_dropout_in_attention_keeps_the_order():
    model = family_models.build("qwen3").train()
    assert why_no_sharing(model) is None
    model.model.layers[0].self_attn.attention_dropout = 0.1
    assert why_no_sharing(model)[:2] == ("unsupported", "attention")
