from tilewright.measure.roster import ATTEMPTS, MAX_KEYS_FAILED, Roster

WORKERS = ["a", "b"]


def fail(roster, worker, key, times=ATTEMPTS):
    for _ in range(times):
        roster.failed(worker, key, "no")


def test_a_failed_job_goes_to_another_worker_and_a_passing_error_is_forgiven():
    roster = Roster()
    fail(roster, "a", "key", ATTEMPTS - 1)
    assert (roster.safest(WORKERS, "key"), roster.safest(["a"], "key")) == (["b"], ["a"])
    roster.succeeded("a", "key")
    fail(roster, "a", "key", ATTEMPTS - 1)
    assert roster.able(WORKERS, "key") == WORKERS


def test_a_worker_is_left_out_of_the_keys_that_it_fails_and_of_all_only_if_it_never_succeeds():
    roster = Roster()
    for key in range(MAX_KEYS_FAILED):
        assert roster.able(WORKERS, key) == WORKERS
        fail(roster, "a", key), fail(roster, "b", key)
        roster.succeeded("b", "small")
        assert roster.safest(WORKERS, key) == []
    assert roster.able(WORKERS, "small") == ["b"]
