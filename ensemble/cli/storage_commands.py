"""The `runs` command, and the `checkpoints` commands, which also accept a CheckpointManager's directory."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from ensemble.cli.flags import declare_flag
from ensemble.cli.output import CommandOutput, show_checkpoints, show_runs
from ensemble.errors import DamagedCheckpoint, InputError
from ensemble.options import DirectoryOptions, RunOptions, Step, StepOptions

if TYPE_CHECKING:
    from ensemble.checkpoint.catalog import CheckpointKey
    from ensemble.checkpoint.store import Store

StepFlag = Annotated[str | None, declare_flag("Restrict to this step, or 'best'.", metavar="STEP")]
StepArgument = Annotated[str | None, typer.Argument(help="The same as --step.", metavar="STEP", show_default=False)]
KeepFlag = Annotated[
    int | None, declare_flag("Keep the latest N checkpoints per member. Default: as in training.", metavar="N", min=0)
]
NoMilestonesFlag = Annotated[bool, declare_flag("Do not keep steps 1000, 2000, 4000 and so on.", "--no-milestones")]
DryRunFlag = Annotated[bool, declare_flag("Show what would be removed, without removing it.", "--dry-run")]
DeleteArguments = Annotated[list[str] | None, typer.Argument(help="Delete a run and its logs.", metavar="delete NAME")]
YesFlag = Annotated[bool, declare_flag("Delete without asking for confirmation.", "--yes")]


def list_checkpoints(output: CommandOutput, options: RunOptions, step: StepFlag = None) -> None:
    """List the checkpoints, with the reason that each is retained."""
    store = _open_store(options)
    with store.lock():
        catalog = store.read_catalog()
        expected_keys = set(catalog.checkpoints if step is None else store.find_step(step, catalog)[1])
        stored_keys, reasons = store.list_stored_keys(), store.get_retention_reasons(catalog)
        get_metrics = store.create_metrics_lookup(catalog)
        rows = [
            _describe_checkpoint(store, key, size) | {"kept": reasons.get(key, []), **get_metrics(key[1])}
            for key, size in store.get_sizes(expected_keys & stored_keys).items()
        ]
    missing = [store.get_location(*key) for key in sorted(expected_keys - stored_keys)]
    output.print_json({"run": store.name, "checkpoints": rows, "missing": missing})
    if not output.as_json:
        show_checkpoints(output, store.name, rows)
    for path in missing:
        output.print_text(f"{path} is missing.", "red")


def verify_checkpoints(output: CommandOutput, options: RunOptions, step: StepFlag = None) -> None:
    """Verify the checksum of every file. The exit code is 1 if a file is corrupt or missing."""
    store = _open_store(options)
    results = list(store.verify(None if step is None else store.find_step(step, store.read_catalog())[1]))
    damaged = [{"path": path, "problem": problem} for path, problem in results if problem]
    output.print_json({"run": store.name, "checked": len(results), "damaged": damaged})
    if damaged:
        problems = "\n".join(entry["problem"] for entry in damaged)
        raise DamagedCheckpoint(f"{store.name}: {len(damaged)} of {len(results)} files are not valid.\n{problems}")
    output.print_text(f"{store.name}: all {len(results)} files are valid.", "green")


def prune_checkpoints(
    output: CommandOutput,
    options: RunOptions,
    keep: KeepFlag = None,
    no_milestones: NoMilestonesFlag = False,
    dry_run: DryRunFlag = False,
) -> None:
    """Remove the checkpoints that the retention policy does not keep. Requires --run if there are several runs."""
    store = _open_store(options, default_to_latest=False)
    retention = store.retention if keep is None else replace(store.retention, keep=keep)
    retention = replace(retention, milestones=retention.milestones and not no_milestones)
    with store.lock() if dry_run else store.storage.lock_for_edit():
        store.verify_latest_checkpoints()
        rows = [_describe_checkpoint(store, key, size) for key, size in store.prune(retention, dry_run=True).items()]
        show_checkpoints(output, f"{'Would remove' if dry_run else 'Removing'} from {store.name}", rows)
        store.prune(retention, dry_run)
        output.print_json({"run": store.name, "dry_run": dry_run, "removed": rows})


def pin_step(output: CommandOutput, options: StepOptions, step_argument: StepArgument = None) -> None:
    """Protect the checkpoints of a step from pruning until the step is unpinned."""
    store = _open_store(options, for_writing=True)
    step = store.pin(_resolve_step_argument(step_argument, options.step))
    _report_change(output, store, f"step {step} is pinned", step=step, pinned=store.read_catalog().pins)


def unpin_step(output: CommandOutput, options: StepOptions, step_argument: StepArgument = None) -> None:
    """Allow the checkpoints of a pinned step to be pruned again."""
    store = _open_store(options, for_writing=True)
    step = store.unpin(_resolve_step_argument(step_argument, options.step))
    _report_change(output, store, f"step {step} is no longer pinned", step=step, pinned=store.read_catalog().pins)


def remove_fitted_combiners(output: CommandOutput, options: RunOptions) -> None:
    """Remove the fitted greedy weights and temperatures, so that their checkpoints can be pruned."""
    from ensemble.runs.root import open_run

    run = open_run(options.root, options.run, for_writing=True)
    with run.edit_catalog() as catalog:
        count, catalog.fitted = len(catalog.fitted), []
    _report_change(output, run, f"fitted combiners removed: {count}", removed=count)


def _open_store(options: RunOptions, **open_keywords: bool) -> "Store[Any]":
    from ensemble.checkpoint.manager_store import find_manager_store
    from ensemble.runs.root import get_run_directory, open_run

    directory = options.root if options.run is None else get_run_directory(options.root, options.run)
    return find_manager_store(directory) or open_run(options.root, options.run, **open_keywords)


def _resolve_step_argument(argument: str | None, flag: Step) -> Step:
    if argument and flag and argument != flag:
        raise InputError(f"Pass one step, not both {argument} and --step {flag}.")
    return argument or flag


def _describe_checkpoint(store: "Store[Any]", key: "CheckpointKey", size: int) -> dict[str, Any]:
    return {"member": key[0], "step": key[1], "path": store.get_location(*key), "bytes": size}


def _report_change(output: CommandOutput, store: "Store[Any]", message: str, **json_fields: Any) -> None:
    output.print_text(f"{store.name}: {message}.")
    output.print_json({"run": store.name, **json_fields})


def list_or_delete_runs(
    output: CommandOutput, options: DirectoryOptions, arguments: DeleteArguments = None, yes: YesFlag = False
) -> None:
    """List all runs, or delete a run."""
    from ensemble.runs.root import format_root, summarize_runs

    if not arguments:
        rows = summarize_runs(options.root)
        output.print_json({"runs": rows})
        if not output.as_json:
            show_runs(output, rows, format_root(options.root))
    elif len(arguments) == 2 and arguments[0] == "delete":
        _delete_run_with_confirmation(output, options, arguments[1], yes)
    else:
        raise InputError("Use `runs` to list the runs, or `runs delete NAME` to remove one.")


def _delete_run_with_confirmation(output: CommandOutput, options: DirectoryOptions, name: str, yes: bool) -> None:
    from ensemble.runs.deletion import delete_run, find_run_to_delete

    storage = find_run_to_delete(options.root, name)
    if not yes:
        prompt = Text(f"Permanently delete {storage.get_location()} and its logs? [y/N] ")
        output.console.print(prompt, end="", soft_wrap=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("Nothing was deleted. Answer y, or pass --yes.")
    preserved_directories = delete_run(storage, Path(options.logs) / name)
    output.print_text(f"Deleted {name}.")
    for directory in preserved_directories:
        output.print_text(f"{directory} is preserved: it contains files that this run did not write.")
    output.print_json({"deleted": name})
