"""Code that runs in a Dask worker. It reads and writes no files."""

import ctypes
import platform
import time

import cloudpickle
import distributed

from ensemble.engines.interface import get_engine
from ensemble.runs.checkpoint import Checkpoint, MetricRecord
from ensemble.training.job import Segment
from ensemble.training.segment import SegmentRunner

_MESSAGE_INTERVAL_SECONDS = 0.5
_runners: dict[str, tuple[str, SegmentRunner]] = {}  # job ID -> (client ID, runner)


def release_orphaned_jobs(live_clients: list[str]) -> None:
    """Remove the jobs of killed drivers, which also stops their segments."""
    for job_id, (owner, _) in list(_runners.items()):
        if owner not in live_clients:
            remove_job(job_id)


def install_job(job_id: str, client_id: str, job: bytes, threads: int) -> tuple[dict[str, str], int]:
    """Cache the job for later segments. Return the machine description and the effective thread count."""
    thread_count = get_engine().set_intra_op_threads(threads)
    _configure_malloc()
    _runners[job_id] = client_id, SegmentRunner(cloudpickle.loads(job))
    return get_engine().describe_machine(), thread_count


def _configure_malloc() -> None:
    """Override Dask's nanny, which makes glibc release freed memory at once and so causes page faults per step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def remove_job(job_id: str) -> None:
    _runners.pop(job_id, None)


def run_segment(job_id: str, segment: Segment) -> Checkpoint | None:
    """Return None if the worker restarted at the same address and so lost the job."""
    if job_id not in _runners:
        return None
    return _runners[job_id][1].run(segment, _DaskChannel(job_id))


class _DaskChannel:
    """Exchanges messages with the driver through the scheduler, at most once per `_MESSAGE_INTERVAL_SECONDS`."""

    def __init__(self, job_id: str) -> None:
        self.job_id, self.worker = job_id, distributed.get_worker()
        self.stop_event = distributed.Event(job_id)
        self.next_report_time = self.next_check_time = 0.0

    def report(self, member: int, record: MetricRecord) -> None:
        if time.monotonic() > self.next_report_time:
            self.next_report_time = time.monotonic() + _MESSAGE_INTERVAL_SECONDS
            self.worker.log_event(self.job_id, [member, *record])

    def set_fallback_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Do nothing: a checkpoint reaches the driver only as the segment's result."""

    def should_stop(self) -> bool:
        if time.monotonic() < self.next_check_time:
            return False
        self.next_check_time = time.monotonic() + _MESSAGE_INTERVAL_SECONDS
        return self.job_id not in _runners or bool(self.stop_event.is_set())
