import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbackend.config import load_config
from dsbackend.config.root import MICRO, STEPS, TOTAL
from dsbackend.errors import ConfigError

SIZES = st.integers(1, 64)


@given(SIZES, SIZES, SIZES)
def test_any_two_sizes_give_the_third(micro, steps, dp):
    sizes = {TOTAL: micro * steps * dp, MICRO: micro, STEPS: steps}
    assert load_config(sizes).batch_sizes(dp) == tuple(sizes.values())
    for left_out in sizes:
        assert load_config({**sizes, left_out: "auto"}).batch_sizes(dp) == tuple(sizes.values())


@pytest.mark.parametrize("sizes", [{TOTAL: 12}, {MICRO: 4}])
def test_one_size_means_no_accumulation(sizes):
    assert load_config(sizes).batch_sizes(3) == (12, 4, 1)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({TOTAL: 8, MICRO: 2, STEPS: 2}, "Set train_batch_size to 12"),
        ({TOTAL: 8}, r"ranks \(3\), such as 6 or 9"),
        ({TOTAL: 8, MICRO: 4}, "such as 12"),
        ({TOTAL: 9, STEPS: 2}, "such as 6 or 12"),
        ({STEPS: 2}, "neither train_batch_size nor"),
        ({TOTAL: "auto", MICRO: "auto", STEPS: 2}, 'is "auto". A client'),
    ],
)
def test_sizes_that_do_not_fit(sizes, message):
    with pytest.raises(ConfigError, match=message):
        load_config(sizes).batch_sizes(3)
