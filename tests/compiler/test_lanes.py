import random

from tilewright.codegen.instructions import Location
from tilewright.compiler.lanes import MAX_LANES, Access, place_in_lanes


def call(written, *read):
    return [Access(Location("arena", at), 8, at == written) for at in (written, *read)]


def test_a_chain_has_one_lane_and_branches_have_their_own():
    assert {each.lane for each in place_in_lanes([call(8 * x + 8, 8 * x) for x in range(5)])} == {0}
    placed = place_in_lanes([call(0), call(8, 0), call(16, 0), call(24, 0), call(32, 8, 16, 24), call(40, 32)])
    assert [(each.lane, each.after) for each in placed] == [(0, []), (0, []), (1, [0]), (2, [0]), (0, [2, 3]), (0, [])]


def test_calls_that_conflict_always_keep_their_order():
    rng = random.Random(0)
    calls = [call(*(rng.randrange(300) for _ in range(3))) for _ in range(150)]
    placed, before = place_in_lanes(calls), []
    for number, each in enumerate(placed):
        direct = {*each.after, *(x for x in range(number) if placed[x].lane == each.lane)}
        before.append(direct.union(*(before[x] for x in direct)))
        for earlier in range(number):
            pairs = [(x, y) for x in calls[earlier] for y in calls[number] if x.is_write or y.is_write]
            assert earlier in before[-1] or all(abs(x.location.at - y.location.at) >= 8 for x, y in pairs)
    assert {each.lane for each in placed} == set(range(MAX_LANES))
