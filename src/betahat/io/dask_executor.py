"""Build and run Dask tasks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any
from uuid import uuid4

from betahat.errors import BetahatError, import_extra
from betahat.io.progress import REFRESH_SECONDS, show_progress


def make_delayed_call(function: Callable[..., Any], *arguments: Any) -> Any:
    return import_extra("dask", "dask").delayed(function, pure=False)(*arguments)


def make_delayed_value(value: Any) -> Any:
    """Wrap `value` so that Dask neither hashes nor traverses it."""
    return import_extra("dask", "dask").delayed(value, name=f"betahat-{uuid4().hex}", traverse=False)


def call_on_worker[R](client: Any, function: Callable[..., R], *arguments: Any) -> R:
    """Call `function` on a worker of `client`, which may see files that this process does not."""
    task = make_delayed_call(function, *map(make_delayed_value, arguments))
    result: R = compute_delayed(client, task)
    return result


def compute_delayed(client: Any, task: Any, progress_tasks: Sequence[Any] = ()) -> Any:
    """Compute `task`. Dask reruns the tasks of a lost worker, so each must depend on its inputs only.

    Args:
        client: A Dask client, or None for the default client or scheduler.
        task: A delayed value or a Dask collection.
        progress_tasks: Dependencies of `task`, each of which is one step of the progress bar.
    """
    distributed = import_extra("distributed", "dask")
    if client is None:
        with suppress(ValueError):
            client = distributed.default_client()
    try:
        return _compute_locally(task) if client is None else _compute_on_cluster(client, task, progress_tasks)
    except BetahatError:
        raise
    except Exception as error:
        raise BetahatError(
            f"Dask could not finish the computation: {type(error).__name__}: {error}\n"
            "Check the data, and that the workers are running and have this version of betahat. "
            "To identify a corrupt file, pass the path or glob as the data."
        ) from error


def _compute_on_cluster(client: Any, task: Any, progress_tasks: Sequence[Any]) -> Any:
    # Futures of the progress tasks themselves would keep their results in worker memory.
    markers = [make_delayed_call(type, progress_task) for progress_task in progress_tasks]
    future, *marker_futures = client.compute([task, *markers])
    with show_progress(len(markers), "step") as update_progress:
        while not future.done():
            with suppress(TimeoutError):
                future.exception(timeout=REFRESH_SECONDS)
            update_progress(sum(marker.done() for marker in marker_futures))
    return future.result()


def _compute_locally(task: Any) -> Any:
    callbacks = import_extra("dask.callbacks", "dask")
    task_counter = count(1)
    with (
        show_progress(None, "task") as update_progress,
        callbacks.Callback(posttask=lambda *_: update_progress(next(task_counter))),
    ):
        return task.compute()
