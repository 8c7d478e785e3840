"""Printing the values of `run.log`, without letting a callback that logs very often flood the screen."""

import time
from collections.abc import Callable, Mapping

from fitkit.base.logged import show_value
from fitkit.base.scores import ScoreValue
from fitkit.base.text import first_lines, printable, shortened
from fitkit.records.logbook import Logged

# So many lines in a row are printed at once. After those, there is one every few seconds.
_MOST_LINES_AT_ONCE = 10
_SECONDS_BETWEEN_FURTHER_LINES = 5.0
_LONGEST_LINE = 400


class LoggedLines:
    """Prints a line for a call of `run.log`, or keeps its values for a later line.

    Args:
        print_line: Prints a text and a line break.
    """

    def __init__(self, print_line: Callable[[str], None]) -> None:
        self._print_line = print_line
        self._newest: dict[str, ScoreValue] = {}
        self._unprinted: dict[str, tuple[int, ScoreValue]] = {}
        self._lines_in_a_row = 0
        self._printed_at = time.perf_counter()

    def add(self, logged: Logged) -> None:
        """Take one call. A value from `on_steps` waits, since that hook fires several times a second."""
        self._newest |= logged.values
        self._unprinted |= {name: (logged.step, value) for name, value in logged.values.items()}
        has_room = logged.hook != "on_steps" and self._lines_in_a_row < _MOST_LINES_AT_ONCE
        if has_room or time.perf_counter() - self._printed_at >= _SECONDS_BETWEEN_FURTHER_LINES:
            self._print()

    def catch_up(self) -> None:
        """Print each name's newest value if it has not been printed, and make room for more lines."""
        self._print()
        self._lines_in_a_row = 0

    def newest_numbers(self) -> list[str]:
        """Return a text such as "bleu 0.3100" for each name whose newest value is a number."""
        return _number_fields(self._newest)

    def _print(self) -> None:
        values_by_step: dict[int, dict[str, ScoreValue]] = {}
        for name, (step, value) in self._unprinted.items():
            values_by_step.setdefault(step, {})[name] = value
        self._unprinted = {}
        for step in sorted(values_by_step):
            self._print_line(_describe(step, values_by_step[step]))
            self._lines_in_a_row += 1
            self._printed_at = time.perf_counter()


def _describe(step: int, values: Mapping[str, ScoreValue]) -> str:
    """Return a line with the step and the numbers, and below it each text, indented."""
    lines = ["  ".join([f"step {step}", *_number_fields(values)])]
    for name, value in values.items():
        if isinstance(value, str):
            caption = f"  {printable(name)}: "
            first, *others = [shortened(line, _LONGEST_LINE) for line in first_lines(value)]
            lines += [caption + first, *(" " * len(caption) + line for line in others)]
    return "\n".join(lines)


def _number_fields(values: Mapping[str, ScoreValue]) -> list[str]:
    return [f"{printable(name)} {show_value(value)}" for name, value in values.items() if not isinstance(value, str)]
