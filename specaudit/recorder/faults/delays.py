"""Time in a provoked run: how long a slow reply is held, and which waits are left out."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from specaudit.recorder.patches import Patches

_LEAST_DELAY = 2.0
_FURTHEST_DEADLINE = 12.0  # later timers are keep-alives, or cost too much to wait for
_LOOKS, _SECONDS_A_LOOK = 4, 0.05  # a thread that has just been woken still looks idle
_MARGIN = 0.4
_SHARE_OF_TIMEOUT = 0.9


def hold(timeout: float | None, clean_seconds: float, has_processes: bool) -> float:
    """Hold a reply until rivals have finished and deadlines have passed, or nearly to the timeout.

    A thread waits here. A task must not, so it is told how many seconds to wait.
    """
    furthest = min(timeout or _FURTHEST_DEADLINE, _FURTHEST_DEADLINE)
    deadlines = [seconds for seconds in _deadlines() if seconds < furthest]
    delay = max(_LEAST_DELAY, *(seconds + _MARGIN for seconds in (clean_seconds, *deadlines)))
    if timeout:
        delay = min(delay, timeout * _SHARE_OF_TIMEOUT)
    if has_processes:  # what they are doing cannot be looked at
        return delay
    if loop := _running_loop():
        is_only_task = hasattr(loop, "_scheduled") and len(sys.modules["asyncio"].all_tasks()) == 1
        return 0 if is_only_task and not deadlines and _others_are_idle() else delay
    end, idle_looks = time.monotonic() + delay, 0
    while idle_looks < _LOOKS and time.monotonic() < end:
        time.sleep(_SECONDS_A_LOOK)
        idle_looks = idle_looks + 1 if _others_are_idle() else 0
    return 0


def is_timer_running() -> bool:
    return any(seconds < _FURTHEST_DEADLINE for seconds in _deadlines())


def on_cancel(callback: Callable[[], None]) -> None:
    """Call back if the current task ends by being cancelled."""
    if loop := _running_loop():
        task = sys.modules["asyncio"].current_task(loop)
        task.add_done_callback(lambda task: callback() if task.cancelled() else None)


def skip_sleeps(patches: Patches, when: Callable[[], bool]) -> None:
    """A call that fails again and again would otherwise cost its whole backoff."""

    def sleep(original: Callable[..., Any], delay: float, *args: Any, **kwargs: Any) -> Any:
        return original(min(delay, 0.01) if when() else delay, *args, **kwargs)

    patches.around(time, "sleep", sleep)
    patches.when_imported("asyncio", lambda module: patches.around(module, "sleep", sleep))


def _running_loop() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio and asyncio._get_running_loop()


def _deadlines() -> Iterator[float]:
    """The seconds until each timer of this loop, and each timed wait of a thread, runs out."""
    loop = _running_loop()
    for timer in getattr(loop, "_scheduled", ()):
        if not timer.cancelled():
            yield timer.when() - loop.time()
    for frame in sys._current_frames().values():
        is_waiting = frame.f_globals.get("__name__") == "threading"
        if is_waiting and isinstance(timeout := frame.f_locals.get("timeout"), int | float):
            yield timeout


def _others_are_idle() -> bool:
    """Whether every other thread waits with no deadline, so that a longer hold changes nothing."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return all(map(_is_idle, frames.values()))


def _is_idle(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    if module == "threading":
        return frame.f_locals.get("timeout", 0) in (None, -1)
    return module == "concurrent.futures.thread" and frame.f_code.co_name == "_worker"
