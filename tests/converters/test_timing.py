from ede_converters.timing import measure_seconds_per_call


def measure_with_fake_clock(durations, **options):
    """Time calls that take `durations` in turn. Return the result and the number of calls made."""
    completed = []
    seconds = measure_seconds_per_call(
        lambda: completed.append(durations[len(completed)]), clock=lambda: sum(completed), **options
    )
    return seconds, len(completed)


def test_fastest_round_is_returned():
    assert measure_with_fake_clock([5, 2, 3, 1], max_round_count=3) == (2, 3)


def test_no_round_starts_after_budget_is_exceeded():
    assert measure_with_fake_clock([5, 4, 1], budget_seconds=8) == (4, 2)
    assert measure_with_fake_clock([5, 4, 1], budget_seconds=1) == (5, 1)


def test_short_calls_are_averaged_over_minimum_round_duration():
    seconds, call_count = measure_with_fake_clock([2] * 200, max_round_count=1, min_round_seconds=200)
    assert seconds == 2
    assert 100 <= call_count <= 125
