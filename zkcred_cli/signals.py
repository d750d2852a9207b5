"""Ctrl-C, SIGTERM and a closed terminal end a command as an error does, so that it cleans up."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class _Stopped(BaseException):
    """Not KeyboardInterrupt, which click turns into status 1."""


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """On one of those signals, unwind the block and exit with 128 plus the signal's number."""
    received: list[signal.Signals] = []
    report_unraisable = sys.unraisablehook

    def stop(number: int, frame: FrameType | None) -> NoReturn:
        received.append(signal.Signals(number))
        raise _Stopped

    def stop_again(event: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finaliser, or in a callback from C."""
        if event.exc_type is _Stopped:
            timer = threading.Timer(0.01, _thread.interrupt_main, received[:1])
            timer.daemon = True
            timer.start()
        else:
            report_unraisable(event)

    sys.unraisablehook = stop_again
    handled = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]  # nohup
    try:
        for each in handled:
            signal.signal(each, stop)
        yield
    except BaseException:
        if not received:  # otherwise it is ours, even if an import has turned it into another
            raise
    finally:
        for each in handled:  # nothing is left to clean up
            signal.signal(each, signal.SIG_IGN if received else signal.SIG_DFL)
    if received:
        with suppress(OSError):  # the terminal may be gone
            sys.stderr.write(f"Interrupted by {received[0].name}.\n")
        sys.exit(128 + received[0])
