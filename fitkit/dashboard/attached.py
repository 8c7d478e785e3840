"""The dashboard's own process, a child of the program that trains. Textual cannot run in a thread of that program."""

import codecs
import contextlib
import gc
import json
import os
import re
import signal
import socket
import sys
import time

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.events import Key
from textual.screen import ModalScreen
from textual.widgets import Button, Static

from fitkit.base.eventlog import Event
from fitkit.base.text import printable
from fitkit.dashboard.app import Board
from fitkit.dashboard.terminal import replay_output
from fitkit.dashboard.view import RunView

_MAX_OUTPUT_BYTES_PER_FRAME = 4096
_MAX_READS_PER_FRAME = 64
_BYTES_PER_READ = 1 << 16
_SECONDS_BETWEEN_CHECKPOINT_SCANS = 1
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_COMMANDS_BY_KEY = {"s": "stop", "k": "kill", "q": "leave"}


class ChoiceDialog(ModalScreen[str]):
    """A question with a button for each key of `options`. Its result is the chosen key; Escape chooses the last."""

    AUTO_FOCUS = ""
    CSS = """
    ChoiceDialog { align: center middle; background: $background 40%; }
    ChoiceDialog > Vertical { width: 66; max-width: 100%; height: auto; padding: 1 2; border: round $primary; }
    ChoiceDialog Horizontal { height: 1; margin-top: 1; align-horizontal: center; }
    ChoiceDialog Button { margin: 0 1; background: $primary 50%; }
    """

    def __init__(self, message: Text, options: dict[str, str]) -> None:
        super().__init__()
        self._message = message
        self._options = options

    def compose(self) -> ComposeResult:
        buttons = [Button(Text(f"[{key}] {text}"), id=key, compact=True) for key, text in self._options.items()]
        yield Vertical(Static(self._message), Horizontal(*buttons))

    def on_key(self, event: Key) -> None:
        key = list(self._options)[-1] if event.key == "escape" else event.key
        if key in self._options and self.is_active:
            event.stop()
            self.dismiss(key)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id)


class OutputTail:
    """Follows the file that the training program prints to, as `tail -f` does."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0
        self._partial_line = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read_lines(self) -> list[str]:
        """Return the new lines as printable text. Of a flood of output, only the end is read."""
        size = os.fstat(self._descriptor).st_size
        if size > self._offset:
            start = max(self._offset, size - _MAX_OUTPUT_BYTES_PER_FRAME)
            text = self._partial_line if start == self._offset else "(more, shown when the screen closes)\n"
            text += self._decoder.decode(os.pread(self._descriptor, size - start, start))
            lines = text.split("\n")
            self._partial_line = lines.pop()
        else:  # A line without its end is shown once it has stopped growing.
            lines = [self._partial_line] if self._partial_line else []
            self._partial_line = ""
        self._offset = size
        return [_visible_text(line) for line in lines]


def _visible_text(line: str) -> str:
    """Return what a terminal would show of a line that redraws itself with carriage returns, without its colours."""
    last_drawn = line.rstrip("\r").rpartition("\r")[2]
    return printable(_CONTROL_SEQUENCE.sub("", last_drawn).expandtabs())


class AttachedBoard(Board):
    """The screen for the run of the parent process, which the user can stop or kill from it.

    Args:
        channel: The socket over which events come and commands go back.
        output_descriptor: The file that the program's output is redirected to.
        program_pid: The id of the program's process.

    Attributes:
        was_closed: Whether the program has asked the screen to close.
    """

    def __init__(self, channel: socket.socket, output_descriptor: int, program_pid: int) -> None:
        self._view = RunView()
        super().__init__([self._view])
        self.was_closed = False
        self._channel = channel
        self._channel.setblocking(False)
        self._is_disconnected = False
        self._partial_event = b""
        self._program_output = OutputTail(output_descriptor)
        self._program_pid = program_pid
        self._checkpoints_scanned_at = 0.0

    def poll(self) -> bool:
        if lines := self._program_output.read_lines():
            self.show_output(Text("\n".join(lines)))

        events = self._receive_events()
        self._view.feed(events)
        kinds = {event["event"] for event in events}
        if "close" in kinds:
            self.was_closed = True
        if self._is_disconnected or self.was_closed:
            self.exit()
        elif "linger" in kinds:
            self._ask("The run is done.", "The screen stays until you leave.", {"q": "leave", "x": "close this"})

        has_new_checkpoint = False
        if "end" in kinds or time.monotonic() - self._checkpoints_scanned_at > _SECONDS_BETWEEN_CHECKPOINT_SCANS:
            self._checkpoints_scanned_at = time.monotonic()
            has_new_checkpoint = self._view.refresh_checkpoint()
        return has_new_checkpoint or bool(events)

    async def action_quit(self) -> None:
        if self._view.outcome not in (None, "running"):
            self._act_on_choice("q")
            return
        saving = "checkpoint, then " if self._view.directory else ""
        remark = f"Stop: {saving}fit returns and the program goes on.\nKill: fit raises KeyboardInterrupt at once."
        self._ask("End this run?", remark, {"s": "stop", "k": "kill", "c": "cancel"})

    def action_interrupt(self) -> None:
        if _is_child_of(self._program_pid):
            os.kill(self._program_pid, signal.SIGINT)

    def _receive_events(self) -> list[Event]:
        """Return the whole events that have arrived, without waiting for more."""
        received = self._partial_event
        for _ in range(_MAX_READS_PER_FRAME):
            try:
                chunk = self._channel.recv(_BYTES_PER_READ)
            except BlockingIOError:
                break
            except ConnectionError:
                chunk = b""
            if not chunk:
                self._is_disconnected = True
                break
            received += chunk
        lines = received.split(b"\n")
        self._partial_event = lines.pop()
        return [json.loads(line) for line in lines]

    def _ask(self, question: str, remark: str, options: dict[str, str]) -> None:
        if isinstance(self.screen, ChoiceDialog):
            self.pop_screen()
        message = Text.assemble((question, "bold"), "\n\n", remark)
        self.push_screen(ChoiceDialog(message, options), self._act_on_choice)

    def _act_on_choice(self, key: str | None) -> None:
        if key not in _COMMANDS_BY_KEY:
            return
        command = _COMMANDS_BY_KEY[key]
        with contextlib.suppress(OSError):
            self._channel.sendall(f"{command}\n".encode())
        if command == "leave":
            self.exit()


def _is_child_of(pid: int) -> bool:
    """Return whether that process is still alive and the parent of this one. An orphan gets another parent."""
    return os.getppid() == pid


def _wait_briefly_for_exit(program_pid: int) -> None:
    for _ in range(10):
        if _is_child_of(program_pid):
            time.sleep(0.02)


def main(channel_descriptor: int, output_descriptor: int, program_pid: int) -> None:
    """Show the screen until it is closed, and end this process. `DashboardProcess` starts it."""
    os.nice(10)  # Training comes first.
    app = AttachedBoard(socket.socket(fileno=channel_descriptor), output_descriptor, program_pid)
    gc.freeze()
    try:
        app.run()
    finally:
        if not app.was_closed:
            _wait_briefly_for_exit(program_pid)  # A signal to both processes ends the program a moment later.
        if not _is_child_of(program_pid):  # The program is gone, so it cannot show its own output.
            replay_output(output_descriptor, sys.stdout.fileno())
    os._exit(app.return_code or 0)
