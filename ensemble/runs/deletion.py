"""Delete a run and its logs. Branches and students have copies of the files they need."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ensemble.checkpoint.files import PARTIAL_SUFFIX, wrap_write_errors
from ensemble.checkpoint.local_storage import LocalStorage, list_entries, remove_empty_directories
from ensemble.checkpoint.remote_storage import UNFINISHED_MARKER, open_storage
from ensemble.errors import EnsembleError, InputError
from ensemble.runs.root import format_root, get_run_directory, list_run_names
from ensemble.runs.run import METADATA_FILE, SPLITS_FILE, Run

# The files of docs/format.md, by their paths relative to the run directory.
_RUN_FILE = re.compile(
    r"(run|catalog)\.json|(catalog|trainer)\.lock|\.unfinished\.partial|lease/\d+|requests/(un)?pin-\d+"
    r"|(splits|arrays|teacher|initial-\d+|(frozen|validation)-[0-9a-f]{16}|backbone-[\w-]+)\.safetensors"
    r"|member-\d+/step-\d{7,}\.safetensors|set-aside/member-\d+-step-\d+\.\d+\.damaged"
)
_RUN_SUBDIRECTORY = re.compile(r"member-\d+|set-aside")
_LOG_SUBDIRECTORY = re.compile(r"member-\d+|ensemble(-of-\d+)?")
_LOG_FILE = re.compile(
    r"member-\d+/events\.out\.tfevents\.\d+\.\d+\.[^.]+|ensemble(-of-\d+)?/"
    r"(events\.out\.tfevents\.\d+\.\d+\.[^.]+|sprite\.png|(labels|outputs|hidden)\.tsv|projector_config\.pbtxt)"
)
_TEMPORARY_FILE = re.compile(rf"(?P<directory>.+/)?(\.[0-9a-f]{{8}})?\.(?P<name>[^/]+){re.escape(PARTIAL_SUFFIX)}")


def find_run_to_delete(root: Path, name: str) -> LocalStorage:
    """The run may be unreadable, or incomplete after an interrupted deletion."""
    storage, names = open_storage(get_run_directory(root, name)), list_run_names(root)
    if name not in names and UNFINISHED_MARKER not in storage.list_names():
        raise InputError(f"There is no run {name} in {format_root(root)}. Runs there: {', '.join(names) or 'none'}.")
    storage.check_not_in_use()
    return storage


def delete_run(storage: LocalStorage, logs: Path) -> list[str]:
    """Delete the files that the run wrote. Return the directories that remain because they contain other files."""
    run_id = None
    with suppress(EnsembleError):
        run_id = Run(storage).id
    has_other_files = storage.delete(_select_run_files, _RUN_SUBDIRECTORY)
    _delete_logs(logs, run_id)
    return [storage.get_location()] * has_other_files + [str(logs)] * logs.exists()


def _matches_file(pattern: re.Pattern[str], name: str) -> bool:
    """Return whether `name` matches `pattern`, or is the temporary file of a name that does."""
    target = temporary.expand(r"\g<directory>\g<name>") if (temporary := _TEMPORARY_FILE.fullmatch(name)) else name
    return bool(pattern.fullmatch(name) or pattern.fullmatch(target))


def _select_run_files(names: Iterable[str]) -> list[str]:
    """The files that identify a run come last, so that an interrupted deletion can be repeated."""
    run_files = (name for name in names if _matches_file(_RUN_FILE, name))
    return sorted(run_files, key=lambda name: name in (METADATA_FILE, SPLITS_FILE))


def _delete_logs(logs: Path, run_id: str | None) -> None:
    """Keep the user's files in `logs`, and the logs of another run with the same name."""
    if not logs.is_dir():
        return
    with wrap_write_errors(logs):
        names, subdirectories = list_entries(logs, _LOG_SUBDIRECTORY)
        log_files = [logs / name for name in names if _matches_file(_LOG_FILE, name)]
        if any(path.name.startswith("events.") and path.suffix != f".{run_id}" for path in log_files):
            return
        for document in filter(_is_report_document, logs.glob("report-*.json")):
            log_files += [document.with_suffix(suffix) for suffix in (".html", ".csv", ".json")]
        for path in log_files:
            path.unlink(missing_ok=True)
    remove_empty_directories([*subdirectories, logs])


def _is_report_document(path: Path) -> bool:
    """A report's JSON file records the path of its page, which distinguishes it from a renamed copy."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return PureWindowsPath(json.loads(path.read_bytes())["report"]).stem == path.stem  # accepts / and \\
    return False
