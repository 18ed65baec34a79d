import family_models
import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from accel import flops
from accel._models._released import RELEASED
from accel.batching import TokenBudgetSampler
from accel.batching._sampler import rates

CONFIG = RELEASED["Qwen3-VL-2B"]


def long_tailed(count):
    lengths = torch.empty(count).log_normal_(6, 1, generator=torch.Generator().manual_seed(0))
    return lengths.clamp(16, 4096).long()


@settings(max_examples=100)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=60), st.integers(100, 300), st.integers(1, 4), st.integers())
def test_every_sample_once_within_the_budget_in_equally_many_steps(lengths, budget, ranks, seed):
    def sampler(rank=None):
        return TokenBudgetSampler(lengths, budget, ranks=ranks, rank=rank, seed=seed)

    # Only the samples beyond whole steps need share a batch, and the smallest do so best.
    spare = len(lengths) % ranks
    try:
        everyone, shares = sampler(), list(map(sampler, range(ranks)))
    except ValueError as error:
        assert "dropped or repeated" in str(error)  # noqa: PT017
        assert len(lengths) < ranks or sum(sorted(lengths)[: 2 * spare]) > budget
        return
    for epoch in range(2):
        for each in (everyone, *shares):
            each.set_epoch(epoch)
        batches = list(everyone)
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert all(0 < sum(lengths[index] for index in batch) <= budget for batch in batches)
        assert [list(share) for share in shares] == [batches[rank::ranks] for rank in range(ranks)]
        assert {len(share) * ranks for share in shares} == {len(batches)} == {len(everyone)}


def test_a_long_tail_wastes_little_and_loads_the_ranks_evenly():
    lengths = long_tailed(5000)
    sides = (lengths // 2).float().sqrt().long().clamp(max=16) * 2 * (torch.arange(5000) % 2)
    batches = list(TokenBudgetSampler(lengths, 8192, patches=sides**2, config=CONFIG, ranks=8))
    counts = [flops.count(CONFIG, lengths[b], [[1, s, s] for s in sides[b].tolist()]) for b in batches]
    tokens = torch.tensor([c.text_linear + c.lm_head + c.vision_linear for c in counts]).double()
    tokens /= flops.count(CONFIG, [1]).total
    assert tokens.max() <= 8192
    assert tokens.mean() > 0.97 * 8192
    steps = torch.tensor([float(c.total) for c in counts]).view(-1, 8)
    assert steps.amax(1).sum() < 1.05 * steps.mean(1).sum()


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def epoch(seed, number):
        sampler = TokenBudgetSampler(long_tailed(500).tolist(), 8192, seed=seed)
        sampler.set_epoch(number)
        return list(sampler)

    state = torch.get_rng_state()
    assert epoch(0, 1) == epoch(0, 1) != epoch(1, 0) != epoch(0, 0)
    assert set(map(frozenset, epoch(0, 0))) != set(map(frozenset, epoch(0, 1)))
    assert torch.equal(torch.get_rng_state(), state)


def test_numpy_values_give_the_same_plan():
    lengths = long_tailed(50).tolist()
    expected = TokenBudgetSampler(lengths, 4096, ranks=2, seed=3)
    stored = numpy.array(lengths[::-1], numpy.uint16)[::-1]
    found = TokenBudgetSampler(stored, numpy.uint16(4096), ranks=numpy.int64(2), seed=numpy.int64(3))
    expected.set_epoch(1)
    found.set_epoch(torch.tensor(1))
    assert list(found) == list(expected)


@pytest.mark.parametrize("model_type", family_models.BY_TYPE)
def test_the_config_of_any_family_will_do(model_type):
    config, has_tower = family_models.config(model_type), bool(family_models.BY_TYPE[model_type].vision)
    assert len(TokenBudgetSampler([50, 50], 100, config=config)) == 1
    assert len(TokenBudgetSampler([50, 50], 100, patches=[4 * has_tower, 0], config=config)) == 1 + has_tower


@pytest.mark.parametrize("name", RELEASED)
def test_without_a_formula_the_rates_are_estimated_within_a_factor_of_two(name):
    counted, estimated = rates(RELEASED[name]), rates(RELEASED[name] | {"model_type": "unknown"})
    assert estimated != counted
    assert all(0.5 < guess / count < 2 for guess, count in zip(estimated, counted, strict=True))


def test_accelerate_shards_it_and_sets_its_epoch():
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    lengths = long_tailed(100)
    for rank in range(3):
        loader = DataLoader(range(100), batch_sampler=TokenBudgetSampler(lengths, 4096, ranks=3), collate_fn=list)
        loader = prepare(loader, num_processes=3, process_index=rank)
        own = TokenBudgetSampler(lengths, 4096, ranks=3, rank=rank)
        for epoch in range(2):
            own.set_epoch(epoch)
            assert (list(loader), len(loader)) == (list(own), len(own))


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        (
            [5, 101, 7, 200],
            {},
            r"sample 1 costs 101 tokens .* budget of 100\. Other samples exceed it too \(1 in all\), such as \[3\]",
        ),
        (
            [5, 90],
            {"patches": [0, 256], "config": CONFIG},
            r"sample 1 costs 1\d\d tokens \(90 tokens and 256 patches\)",
        ),
        ([5, 6], {"patches": [0, 4]}, "pass the model's config"),
        ([5, 6], {"patches": [0], "config": CONFIG}, "2 lengths, but 1 counts"),
        ([90, 90, 90], {"ranks": 2}, "3 samples cannot give 2 ranks"),
        ([5, 0], {}, "sample 1 has 0 in lengths"),
        ([], {}, "one integer for each sample"),
        ([1.5], {}, "one integer for each sample"),
        ([5, None], {}, "lengths must hold one integer for each sample, but sample 1 has None"),
        (numpy.array([5, numpy.nan]), {}, "sample 1 has nan"),
        ([5, "7"], {}, "sample 1 has '7'"),
        ([5, [1, 2]], {}, r"sample 1 has \[1, 2\]"),
        ([True], {}, "sample 0 has True"),
        ([5, 2**63], {}, "sample 1 has 9223372036854775808"),
        ({1: 50, 2: 50}, {}, "in the data set's order"),
        ({50, 60}, {}, "in the data set's order"),
        (50, {}, "as a list or a column"),
        ([5, 6], {"patches": [4, None], "config": CONFIG}, "patches must hold .* sample 1 has None"),
        ([5], {"patches": [4], "config": CONFIG["text_config"]}, "no Qwen vision encoder"),
        ([5], {"seed": None}, "seed must be an integer, the same on every rank"),
        ([5], {"rank": 1}, "rank must be from 0 to 0"),
        ([5], {"ranks": 0}, "ranks must be a positive integer"),
    ],
)
def test_bad_input(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        TokenBudgetSampler(lengths, 100, **options)
