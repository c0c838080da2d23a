"""Measure the peak memory of the driver, the Python workers and the JVM."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import psutil


@dataclass
class PeakMemory:
    """The largest resident size of any one process, in MiB."""

    driver: int = 0
    worker: int = 0
    jvm: int = 0


@contextlib.contextmanager
def monitor_memory() -> Iterator[PeakMemory]:
    peaks, stop_event, driver = PeakMemory(), threading.Event(), psutil.Process()

    def poll_memory() -> None:
        while not stop_event.wait(0.05):
            for process in (driver, *driver.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    name = process.name()
                    if name == "java" or "python" in name:  # A fork of the JVM has a thread's name until it starts.
                        process_type = "driver" if process is driver else "jvm" if name == "java" else "worker"
                        resident_mib = process.memory_info().rss // 2**20
                        setattr(peaks, process_type, max(getattr(peaks, process_type), resident_mib))

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield peaks
    finally:
        stop_event.set()
        thread.join()
