import pytest

from tilewright.blas.races import wins


@pytest.mark.parametrize(
    ("ours", "is_won"),
    [
        ([0.9] * 9, True),
        ([0.9] * 8 + [5.0], True),
        ([0.5] * 7 + [1.1] * 2, False),
        ([0.5] * 21 + [1.1] * 10, True),
        ([0.98] * 31, False),
        ([0.5] * 4, False),
        ([], False),
    ],
)
def test_a_win_needs_a_margin_and_more_rounds_than_chance_explains(ours, is_won):
    assert wins(ours, [1.0] * len(ours)) == is_won


def test_a_library_that_is_faster_whenever_it_is_left_alone_is_not_beaten():
    assert not wins([1.0] * 31, [0.9] + [3.0] * 30)
