"""Run segments on Dask workers. Each worker receives the job once.

Segments are pinned to workers that hold the job, because Dask would evict the data from an idle worker and resend it.
Only the training thread tracks workers. Dask's threads only resolve futures and record progress, so the workers
that `get_capacity` counted are still registered when `submit` runs.
"""

import pickle
import sys
import sysconfig
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import distributed

import ensemble
from ensemble.engines.interface import get_engine
from ensemble.errors import EnsembleError
from ensemble.runs.checkpoint import Checkpoint, MetricRecord
from ensemble.training.events import Listener, Notice
from ensemble.training.executors import dask_worker
from ensemble.training.executors.hosts import Executor, LocalHost
from ensemble.training.job import Job, Segment
from ensemble.training.segment import SegmentRunner

NO_WORKER_TIMEOUT_SECONDS = 60.0
_MAX_CONSECUTIVE_WORKER_FAILURES = 5  # then the workload is assumed to be the cause


class WorkerRegistry:
    """Tracks Dask workers. Raises `EnsembleError` if none is available within `NO_WORKER_TIMEOUT_SECONDS`."""

    def __init__(self, client: distributed.Client, emit: Listener) -> None:
        self.client, self.emit, self.address = client, emit, client.scheduler.address
        self.idle_since: float | None = None
        self.connection_error: EnsembleError | None = None  # cached, because each retry would wait for a timeout

    def get_slot_counts(self, has_running_segments: bool = False) -> dict[str, int]:
        """Return the slot count by address. It is 0 for a worker that Dask has paused for lack of memory."""
        if self.connection_error:
            raise self.connection_error
        try:
            slots = dict.fromkeys(self.client.nthreads(), 0) | self.client.sync(self.client.scheduler.ncores_running)
        except Exception as error:  # Dask raises a bare Exception once its client has closed
            self.connection_error = EnsembleError(f"The Dask scheduler at {self.address} is not responding ({error}).")
            raise self.connection_error from error
        if has_running_segments or any(slots.values()):
            self.idle_since = None
        elif slots:
            self._check_idle_timeout("Every worker is paused for lack of memory.", "Increase their --memory-limit.")
        else:
            self._check_idle_timeout("The cluster has no workers.", f"Start one with `dask worker {self.address}`.")
        return dict(slots)

    def _check_idle_timeout(self, problem: str, advice: str) -> None:
        if self.idle_since is None:
            self.idle_since = time.monotonic()
            self.emit(Notice(f"{problem} Waiting up to {NO_WORKER_TIMEOUT_SECONDS:.0f} s for a worker."))
        elif time.monotonic() - self.idle_since > NO_WORKER_TIMEOUT_SECONDS:
            raise EnsembleError(f"{problem} {advice}")


def check_worker_version(client: distributed.Client, address: str) -> None:
    def get_version() -> str | None:  # nested so that it is pickled by value, for a worker without the package
        try:
            return str(__import__("ensemble").__version__)
        except (ImportError, AttributeError):
            return None

    actual, expected = client.run(get_version, workers=[address])[address], ensemble.__version__
    if actual != expected:
        problem = f"has ensemble {actual}" if actual else "lacks the ensemble package"
        raise EnsembleError(f"The worker at {address} {problem}. Install ensemble {expected} on every worker.")


@dataclass(frozen=True, eq=False)
class _SubmittedSegment:
    """A segment on a worker. Only the first value set on `result` takes effect."""

    address: str
    remote: distributed.Future
    start_checkpoint: Checkpoint  # the result if the segment is lost
    result: "Future[Checkpoint]"

    def collect(self, _: object) -> None:
        with suppress(InvalidStateError):
            try:
                self.result.set_result(self.remote.result(timeout=NO_WORKER_TIMEOUT_SECONDS) or self.start_checkpoint)
            except (distributed.KilledWorker, distributed.CancelledError, TimeoutError):
                self.result.set_result(self.start_checkpoint)
            except Exception as error:
                self.result.set_exception(error)

    def cancel(self) -> None:
        with suppress(InvalidStateError):
            self.result.set_result(self.start_checkpoint)
        self.remote.release()

    @property
    def is_lost(self) -> bool:
        return not self.result.exception() and self.result.result() is self.start_checkpoint


class DaskExecutor:
    def __init__(
        self, client: distributed.Client, job: Job, machine: dict[str, str], limit: int | None, emit: Listener
    ) -> None:
        self.latest_metrics: dict[int, MetricRecord] = {}
        self.client, self.machine, self.max_workers, self.emit = client, machine, limit or sys.maxsize, emit
        self.job_id = f"ensemble-{uuid.uuid4().hex}"
        self.threads, self.serialized_job = job.config.threads, _serialize_job(job)
        self.worker_registry = WorkerRegistry(client, emit)
        self.ready_slots: dict[str, int] = {}  # by address, for workers that hold the job
        self.install_futures: dict[str, distributed.Future] = {}
        self.submitted_segments: list[_SubmittedSegment] = []
        self.failure_counts: Counter[str] = Counter()  # by workload
        self.is_stopping = False
        self.next_notice_time = time.monotonic() + 15
        client.subscribe_topic(self.job_id, self._on_report)

    def get_capacity(self) -> int:
        """Also act as the heartbeat: admit new workers, and reclaim the segments of lost and paused workers."""
        try:
            slots = self.worker_registry.get_slot_counts(has_running_segments=bool(self.submitted_segments))
        except EnsembleError:
            for submitted in self.submitted_segments:
                submitted.cancel()
            raise
        self._update_segments(slots)
        for address in slots.keys() - self.ready_slots.keys():
            if slots[address] and not self.is_stopping:
                self._install_job(address)
        active_counts = Counter(submitted.address for submitted in self.submitted_segments)
        self.ready_slots = {address: slots[address] or active_counts[address] for address in self.ready_slots}
        if self.install_futures and not self.ready_slots and time.monotonic() > self.next_notice_time:
            self.next_notice_time = time.monotonic() + NO_WORKER_TIMEOUT_SECONDS
            self.emit(Notice("Waiting for a worker to accept the job. The workers may be busy with other tasks."))
        return min(self.max_workers, sum(self.ready_slots.values()))

    def _update_segments(self, slots: dict[str, int]) -> None:
        for submitted in list(self.submitted_segments):
            if submitted.address not in slots:
                submitted.cancel()
            if submitted.result.done():
                self.submitted_segments.remove(submitted)
                self._update_failure_count(f"member {submitted.start_checkpoint.member}", submitted.is_lost)
                if submitted.is_lost:
                    self._remove_worker(submitted.address)
            elif not slots[submitted.address] and not submitted.remote.done() and not self._has_started(submitted):
                self.submitted_segments.remove(submitted)  # a paused worker finishes running tasks and starts none
                submitted.cancel()
        for address in (self.ready_slots.keys() | self.install_futures.keys()) - slots.keys():
            was_installing = address in self.install_futures
            self._remove_worker(address)
            if was_installing and not self.ready_slots:
                self._update_failure_count("the data", has_failed=True)

    def _has_started(self, submitted: _SubmittedSegment) -> bool:
        with suppress(OSError, KeyError):  # the worker may have exited
            return any(self.client.call_stack([submitted.remote]).values())
        return False

    def _remove_worker(self, address: str) -> None:
        if address in self.ready_slots or address in self.install_futures:
            self.ready_slots.pop(address, None)
            self.install_futures.pop(address, None)
            self.emit(Notice(f"The worker at {address} disconnected. Its segments are reassigned."))

    def _update_failure_count(self, workload: str, has_failed: bool) -> None:
        self.failure_counts[workload] = self.failure_counts[workload] + 1 if has_failed else 0
        if self.failure_counts[workload] >= _MAX_CONSECUTIVE_WORKER_FAILURES:
            raise EnsembleError(f"Every worker that receives {workload} crashes. The workers may need more memory.")

    def _install_job(self, address: str) -> None:
        if address not in self.install_futures:
            with suppress(OSError, KeyError):  # the worker may have exited
                check_worker_version(self.client, address)
                clients = list(self.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.clients)))
                self.client.run(dask_worker.release_orphaned_jobs, clients, workers=[address])
                arguments = (self.job_id, self.client.id, self.serialized_job, self.threads)
                self.install_futures[address] = self._submit(address, dask_worker.install_job, *arguments)
        elif self.install_futures[address].done():
            try:
                machine, threads = self.install_futures.pop(address).result()
            except distributed.KilledWorker:
                return
            except Exception as error:
                raise EnsembleError(f"The worker at {address} cannot load the job: {error!r}.") from error
            if (machine, threads) != (self.machine, self.threads):
                self.emit(
                    Notice(f"Results of the worker at {address} are not bit-identical: {machine}, {threads} threads.")
                )
            self._update_failure_count("the data", has_failed=False)
            self.ready_slots[address] = 0

    def submit(self, segment: Segment) -> "Future[Checkpoint]":
        active_counts = Counter(submitted.address for submitted in self.submitted_segments)
        address = max(self.ready_slots, key=lambda address: self.ready_slots[address] - active_counts[address])
        remote = self._submit(address, dask_worker.run_segment, self.job_id, segment)
        submitted = _SubmittedSegment(address, remote, replace(segment.start, tensors={}), Future())
        self.submitted_segments.append(submitted)
        remote.add_done_callback(submitted.collect)
        return submitted.result

    def _submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> distributed.Future:
        """Send the task as bytes, so that the Dask scheduler, which unpickles tasks, does not need this package."""

        def call_pickled(payload: bytes) -> Any:  # nested so that it is pickled by value
            function, arguments = pickle.loads(payload)
            return function(*arguments)

        key = f"{function.__name__}-{uuid.uuid4().hex}"
        payload = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        return self.client.submit(call_pickled, payload, key=key, workers=[address], pure=False)

    def _on_report(self, event: tuple[float, list[Any]]) -> None:
        member, step, loss, accuracy = event[1]
        self.latest_metrics[member] = step, loss, accuracy

    def stop(self) -> None:
        if not self.is_stopping and not self.worker_registry.connection_error:
            self.is_stopping = True
            with suppress(Exception):  # the scheduler may be unreachable
                distributed.Event(self.job_id, self.client).set()
            # A segment that has reported no step is still compiling, so it has no progress to save.
            for submitted in list(self.submitted_segments):
                start = submitted.start_checkpoint
                if not submitted.remote.done() and self.latest_metrics.get(start.member, (0,))[0] <= start.step:
                    self.submitted_segments.remove(submitted)
                    submitted.cancel()

    def close(self) -> None:
        if self.worker_registry.connection_error:
            return
        self.stop()
        with suppress(Exception):
            self.client.unsubscribe_topic(self.job_id)
            self.client.run(dask_worker.remove_job, self.job_id, workers=list(self.ready_slots), on_error="ignore")


def _serialize_job(job: Job) -> bytes:
    """Pickle user modules by value, because workers may not have their files."""
    site_paths = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib"))
    modules = filter(None, {sys.modules.get(getattr(spec.builder, "__module__", "")) for spec in job.model_specs})
    user_modules = [module for module in modules if not (getattr(module, "__file__", "") or "").startswith(site_paths)]
    for module in user_modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(job)
    finally:
        for module in user_modules:
            cloudpickle.unregister_pickle_by_value(module)


class DaskHost:
    def __init__(self, client: distributed.Client, emit: Listener) -> None:
        self.client, self.emit = client, emit
        registry = WorkerRegistry(client, emit)
        while not any((slots := registry.get_slot_counts()).values()):
            time.sleep(0.2)
        self.slots = {address: count for address, count in slots.items() if count}
        for address in self.slots:
            check_worker_version(client, address)
        hosts = self._run_on_workers(LocalHost)
        self.machine, self.has_bfloat16 = hosts[0].machine, all(host.has_bfloat16 for host in hosts)
        get_engine().set_intra_op_threads(1)  # the driver only evaluates

    def set_intra_op_threads(self, threads: int) -> int:
        """Return the effective count: a worker that has already started TensorFlow keeps its thread count."""
        thread_counts = self._run_on_workers(LocalHost().set_intra_op_threads, threads)
        return next((count for count in thread_counts if count != threads), threads)

    def create_executor(self, runner: SegmentRunner, workers: int | None) -> Executor:
        return DaskExecutor(self.client, runner.job, self.machine, workers, self.emit)

    def _run_on_workers(self, function: Any, *arguments: Any) -> list[Any]:
        results = self.client.run(function, *arguments, workers=list(self.slots), on_error="return")
        successes = [result for result in results.values() if not isinstance(result, Exception)]
        if not successes:
            raise EnsembleError(f"No worker of the cluster could start TensorFlow: {next(iter(results.values()))!r}.")
        return successes
