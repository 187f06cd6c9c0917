"""Counting the bytes that cross between host and device, and the synchronizations, without a GPU."""

import contextlib
import dataclasses
import threading

_active_counts = []
_lock = threading.Lock()


@dataclasses.dataclass
class TransferCounts:
    bytes_to_host: int = 0
    bytes_to_device: int = 0
    synchronization_count: int = 0


@contextlib.contextmanager
def count_transfers():
    """Yield the `TransferCounts` of all threads inside this context. It needs the fake GPU.

    The fake GPU's tensors are all on the CPU, so for torch the counts are an upper bound: every byte that
    passes between a tensor and NumPy or Python. Kernel parameters are not counted.
    """
    _active_counts.append(counts := TransferCounts())
    try:
        yield counts
    finally:
        _active_counts.pop()


def record_synchronization(bytes_to_host=0):
    with _lock:
        for counts in _active_counts:
            counts.synchronization_count += 1
            counts.bytes_to_host += bytes_to_host


def record_upload(byte_count):
    with _lock:
        for counts in _active_counts:
            counts.bytes_to_device += byte_count
