"""The `Host` and `Executor` protocols, their local implementations, and the connection to a cluster."""

import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ensemble.engines.interface import get_engine
from ensemble.errors import EnsembleError, InputError
from ensemble.option_formatting import format_option
from ensemble.runs.checkpoint import Checkpoint, MetricRecord
from ensemble.training.events import Listener
from ensemble.training.job import Segment
from ensemble.training.segment import SegmentRunner

CONNECT_TIMEOUT_SECONDS = 10


class Executor(Protocol):
    latest_metrics: dict[int, MetricRecord]  # by member

    def get_capacity(self) -> int:
        """Return the number of segments that can currently run concurrently."""

    def submit(self, segment: Segment) -> "Future[Checkpoint]":
        """Start `segment`. A lost segment resolves to its start step, with no tensors."""

    def stop(self) -> None:
        """Make running segments return at their current step."""

    def close(self) -> None: ...


class Host(Protocol):
    machine: dict[str, str]  # the properties that affect rounding
    has_bfloat16: bool

    def set_intra_op_threads(self, threads: int) -> int: ...
    def create_executor(self, runner: SegmentRunner, workers: int | None) -> Executor: ...


@dataclass(eq=False)
class ThreadChannel:
    latest_metrics: dict[int, MetricRecord]
    stop_event: threading.Event
    fallback_checkpoint: Checkpoint | None  # the result of an immediate stop, if it is known
    result: "Future[Checkpoint]" = field(default_factory=Future)

    def report(self, member: int, record: MetricRecord) -> None:
        self.fallback_checkpoint, self.latest_metrics[member] = None, record

    def set_fallback_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.fallback_checkpoint = checkpoint

    def should_stop(self) -> bool:
        return self.stop_event.is_set()


class ThreadExecutor:
    def __init__(self, runner: SegmentRunner, workers: int) -> None:
        self.latest_metrics: dict[int, MetricRecord] = {}
        self._runner, self._workers = runner, workers
        self._pool = ThreadPoolExecutor(workers)
        self._stop_event = threading.Event()
        self._channels: set[ThreadChannel] = set()

    def get_capacity(self) -> int:
        return self._workers

    def submit(self, segment: Segment) -> "Future[Checkpoint]":
        channel = ThreadChannel(self.latest_metrics, self._stop_event, replace(segment.start, tensors={}))
        self._channels.add(channel)
        self._pool.submit(self._run, segment, channel)
        return channel.result

    def _run(self, segment: Segment, channel: ThreadChannel) -> None:
        with suppress(InvalidStateError):  # `stop` may have set the result
            try:
                checkpoint = self._runner.run(segment, channel)
            except BaseException as error:
                self._channels.discard(channel)
                channel.result.set_exception(error)
            else:
                self._channels.discard(channel)
                channel.result.set_result(checkpoint)

    def stop(self) -> None:
        """Do not wait for compilation, which has no progress to save and can outlast a preemption notice."""
        self._stop_event.set()
        for channel in self._channels.copy():
            if checkpoint := channel.fallback_checkpoint:
                with suppress(InvalidStateError):
                    channel.result.set_result(checkpoint)

    def close(self) -> None:
        self.stop()
        self._pool.shutdown(wait=not self._channels)


class LocalHost:
    def __init__(self) -> None:
        self.machine, self.has_bfloat16 = get_engine().describe_machine(), get_engine().supports_bfloat16()

    def set_intra_op_threads(self, threads: int) -> int:
        return get_engine().set_intra_op_threads(threads)

    def create_executor(self, runner: SegmentRunner, workers: int | None) -> Executor:
        return ThreadExecutor(runner, workers or get_engine().default_worker_count)


@contextmanager
def connect_to_cluster(cluster: Any, emit: Listener) -> Iterator[Host]:
    """Connect before TensorFlow is imported, to fail fast. `cluster` is an address, or a client that stays open."""
    try:
        import distributed
    except ImportError as error:
        problem = f"{format_option('cluster')} needs Dask, an optional extra."
        raise InputError(f'{problem} In the checkout: pip install ".[cluster]"') from error

    with ExitStack() as stack:
        client = cluster
        if not isinstance(cluster, distributed.Client):
            try:
                client = distributed.Client(cluster, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
                stack.enter_context(client)
            except (ValueError, TypeError) as error:
                raise InputError(f"Cannot use the cluster address {cluster!r}: {error}") from error
            except (OSError, RuntimeError) as error:
                problem = f"Cannot reach a Dask scheduler at {cluster} ({error})."
                raise EnsembleError(f"{problem} Start one with `dask scheduler`.") from error
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Sending large graph")  # checkpoints are sent intentionally
        with ThreadPoolExecutor(1) as pool:  # the workers import TensorFlow while the driver does
            pool.submit(client.run, get_engine, on_error="ignore")
            get_engine()
        from ensemble.training.executors.dask_cluster import DaskHost  # imports Dask

        yield DaskHost(client, emit)
