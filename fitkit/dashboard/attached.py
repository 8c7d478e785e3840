"""The dashboard's own process, beside a program that trains: Textual cannot run in a thread."""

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

from fitkit.base.text import printable
from fitkit.dashboard.app import Board
from fitkit.dashboard.terminal import replay
from fitkit.dashboard.view import RunView

_BYTES_OF_OUTPUT_PER_FRAME = 4096
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Choice(ModalScreen[str]):
    """Answers with a key of `options`, pressed or clicked. Escape picks the last."""

    AUTO_FOCUS = ""
    CSS = """
    Choice { align: center middle; background: $background 40%; }
    Choice > Vertical { width: 66; max-width: 100%; height: auto; padding: 1 2; border: round $primary; }
    Choice Horizontal { height: 1; margin-top: 1; align-horizontal: center; }
    Choice Button { margin: 0 1; background: $primary 50%; }
    """

    def __init__(self, message: Text, options: dict[str, str]) -> None:
        super().__init__()
        self._message, self._options = message, options

    def compose(self) -> ComposeResult:
        buttons = [Button(Text(f"[{key}] {text}"), id=key, compact=True) for key, text in self._options.items()]
        yield Vertical(Static(self._message), Horizontal(*buttons))

    def on_key(self, event: Key) -> None:
        key = event.key
        if (key in self._options or key == "escape") and self.is_active:
            event.stop()
            self.dismiss(key if key in self._options else [*self._options][-1])

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id)


class Attached(Board):
    """Events come over `channel`, and commands go back over it. `output` is the file that the program prints to."""

    def __init__(self, channel: socket.socket, output: int, program: int) -> None:
        super().__init__([RunView()])
        self._channel, self._file, self._program = channel, output, program
        self._received, self._read, self._unfinished = b"", 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._looked_at, self.was_closed = 0.0, False
        channel.setblocking(False)

    def poll(self) -> bool:
        self._show_output()
        view, is_cut_off = self.views[0], False
        with contextlib.suppress(BlockingIOError):
            for _ in range(64):
                try:
                    self._received += (chunk := self._channel.recv(1 << 16))
                except ConnectionError:
                    chunk = b""
                if is_cut_off := not chunk:
                    break
        *lines, self._received = self._received.split(b"\n")
        events = [json.loads(line) for line in lines]
        view.feed(events)
        kinds = {event["event"] for event in events}
        self.was_closed |= "close" in kinds
        if is_cut_off or self.was_closed:
            self.exit()
        elif "linger" in kinds:
            self._ask("The run is done.", "The screen stays until you leave.", q="leave", x="close this")
        if time.monotonic() - self._looked_at > 1 or "end" in kinds:
            self._looked_at = time.monotonic()
            return view.look_for_checkpoints() or bool(events)
        return bool(events)

    def _show_output(self) -> None:
        size = os.fstat(self._file).st_size
        if size > self._read:
            start = max(self._read, size - _BYTES_OF_OUTPUT_PER_FRAME)
            text = self._unfinished if start == self._read else "(more, shown when the screen closes)\n"
            text += self._decoder.decode(os.pread(self._file, size - start, start))
            *lines, self._unfinished = text.split("\n")
        else:  # A line without its end is shown once it has stopped growing.
            lines, self._unfinished = [self._unfinished] if self._unfinished else [], ""
        self._read = size
        if lines:
            self.output.display = True
            last_parts = (_COLOUR_CODE.sub("", line.rstrip("\r").rpartition("\r")[2]).expandtabs() for line in lines)
            self.call_after_refresh(self.output.write, Text("\n".join(map(printable, last_parts))))

    def _ask(self, question: str, remark: str, **options: str) -> None:
        if isinstance(self.screen, Choice):
            self.pop_screen()
        self.push_screen(Choice(Text.assemble((question, "bold"), "\n\n", remark), options), self._obey)

    def _obey(self, key: str | None) -> None:
        if command := {"s": "stop", "k": "kill", "q": "leave"}.get(str(key)):
            with contextlib.suppress(OSError):
                self._channel.sendall(f"{command}\n".encode())
        if key == "q":
            self.exit()

    async def action_quit(self) -> None:
        view = self.views[0]
        if view.outcome not in (None, "running"):
            self._obey("q")
            return
        saves = "checkpoint, then " if view.directory else ""
        remark = f"Stop: {saves}fit returns and the program goes on.\nKill: fit raises KeyboardInterrupt at once."
        self._ask("End this run?", remark, s="stop", k="kill", c="cancel")

    def action_interrupt(self) -> None:
        if os.getppid() == self._program:
            os.kill(self._program, signal.SIGINT)


def main(channel: int, output: int, program: int) -> None:
    os.nice(10)
    app = Attached(socket.socket(fileno=channel), output, program)
    gc.freeze()
    try:
        app.run()
    finally:
        for _ in range(0 if app.was_closed else 10):  # A signal to both ends the program a moment later.
            time.sleep(0.02 * (os.getppid() == program))
        if os.getppid() != program:  # It cannot show its own output any more.
            replay(output, sys.stdout.fileno())
    os._exit(app.return_code or 0)
