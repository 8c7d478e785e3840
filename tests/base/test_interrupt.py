"""The `Interrupter` by itself, with no run under way."""

import fitkit as fk


def test_the_first_error_wins_over_stops_or_later_errors():
    interrupter = fk.Interrupter()
    first = OSError("first")
    interrupter.stop("early")
    interrupter.fail(first)
    interrupter.fail(KeyError("second"))
    interrupter.stop("late")
    assert (interrupter.should_stop, interrupter.interruption, interrupter.error) == (True, None, first)


def test_only_a_later_error_becomes_a_note():
    interrupter = fk.Interrupter()
    first = OSError("first")
    interrupter.stop("early")
    interrupter.fail(first)
    interrupter.fail(KeyError("second"))
    interrupter.stop("late")
    assert first.__notes__ == ["Also failed: KeyError: 'second'"]


def test_reset_forgets_everything():
    interrupter = fk.Interrupter()
    interrupter.stop("early")
    interrupter.fail(OSError("first"))
    interrupter.reset()
    assert (interrupter.should_stop, interrupter.error) == (False, None)
