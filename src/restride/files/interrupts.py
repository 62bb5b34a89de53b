"""Ctrl-C and `kill` during a conversion: they undo it, until its files start to move into place. Then they wait."""

import signal
import sys
import threading
from types import FrameType
from typing import Any, Self

from restride import system


class Interrupts:
    """While it is entered, a signal that would end the process raises SystemExit, so that partial files are removed.

    Only the main thread can handle signals, so on another this does nothing.
    """

    def __init__(self) -> None:
        self._former: dict[int, Any] = {}
        self._is_holding = False
        self._held: int | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *system.ENDING_SIGNALS):
                # A signal that is ignored, as under nohup, stays so.
                if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    self._former[number] = handler
                    signal.signal(number, self._receive)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._former.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        self._is_holding = True

    @property
    def has_held(self) -> bool:
        return self._held is not None

    def release(self, outcome: str) -> None:
        """Act on a signal that was held, after printing `outcome`: an exit or a traceback suggests a failure."""
        if self._held is not None:
            print(outcome, file=sys.stderr)
            self._deliver(self._held, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        was_holding, self._is_holding = self._is_holding, True
        if was_holding:
            self._held = number
        else:
            # If this raises, later signals are held, and cannot cut the cleaning up short.
            self._deliver(number, frame)
            self._is_holding = False

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        if not callable(handler := self._former[number]):
            raise SystemExit(128 + number)
        handler(number, frame)
