"""Each change that a task can go through, and how a client sees the outcome.

A change returns None where it does not apply, so making one twice does no harm.
"""

import time
from typing import Any

from mcpwire._backends.tasks import Task
from mcpwire._protocol import framing
from mcpwire._protocol.codes import INTERNAL_ERROR, over_limit
from mcpwire._protocol.events import iso_time
from mcpwire._protocol.framing import Object
from mcpwire._protocol.tasks import PROGRESS_KEY
from mcpwire.errors import MCPError

_POLL_MS = 500
_MAX_MESSAGE_LENGTH = 1024


def changed(task: Task, **fields: Any) -> Task:
    fields.setdefault("updated", max(time.time(), task.updated))
    return task._replace(revision=task.revision + 1, **fields)


def started(run: str, task: Task) -> Task | None:
    if task.place != "queued":
        return None
    return changed(task, run=run, runs=task.runs + 1, message=None, progress={})


def handed_back(task: Task) -> Task:
    """For a run whose function was never called."""
    return changed(task, run=None, runs=task.runs - 1, message="Waiting for a worker")


def requeued(task: Task) -> Task | None:
    """For one that was taken from the queue and not started."""
    return changed(task, updated=task.updated) if task.place == "queued" else None


def progressed(progress: Object, task: Task) -> Task:
    numbers = " of ".join(
        f"{progress[key]:.15g}" for key in ("progress", "total") if key in progress
    )
    return changed(task, progress=progress, message=progress.get("message") or numbers)


def shortened(message: object) -> str:
    return str(message)[:_MAX_MESSAGE_LENGTH]


def asking(key: str, question: Object, fingerprint: str, task: Task) -> Task | None:
    if key in task.questions or key in task.answers:
        return None
    asked = task.asked | {key: fingerprint}
    return changed(task, questions=task.questions | {key: question}, asked=asked)


def withdrawn(key: str, task: Task) -> Task | None:
    if key not in task.questions:
        return None
    return changed(task, questions={k: each for k, each in task.questions.items() if k != key})


def answered(responses: Object, task: Task) -> Task | None:
    if not (new := {key: responses[key] for key in task.questions if key in responses}):
        return None
    left = {key: each for key, each in task.questions.items() if key not in new}
    return changed(task, questions=left, answers=task.answers | new)


def _ended(task: Task, status: str, **fields: Any) -> Task:
    return changed(task, status=status, run=None, questions={}, asked={}, answers={}, **fields)


def completed(response: bytes, progress: Object, task: Task) -> Task:
    return _ended(task, "completed", response=response, progress=progress, message=None)


def failed(error: MCPError, task: Task) -> Task:
    response = framing.error(task.id, error)
    return _ended(task, "failed", response=response, message=shortened(error.message))


def cancelled(task: Task) -> Task | None:
    return None if task.place == "ended" else _ended(task, "cancelled", message=None)


def revoked(task: Task) -> Task | None:
    why = "Its caller's access was revoked"
    return None if task.place == "ended" else _ended(task, "cancelled", message=why)


def interruption(cause: str) -> MCPError:
    return MCPError(INTERNAL_ERROR, f"The task was interrupted: {cause}", {"reason": "interrupted"})


def interrupted(cause: str, task: Task) -> Task:
    """Its answers stay, so that the next run need not ask again."""
    if task.runs > task.retries:
        return failed(interruption(cause), task)
    message = f"Waiting to run again, as {cause}"
    return changed(task, run=None, questions={}, progress={}, message=message)


def abandoned(task: Task) -> Task | None:
    return failed(interruption("the server stopped"), task) if task.place == "queued" else None


def overdue(ttl: float, task: Task) -> Task | None:
    if task.place == "running":
        return interrupted("its worker died", task)
    if time.time() >= task.updated + ttl:
        return failed(over_limit("No worker took the task in time", "task_ttl", ttl), task)
    return requeued(task)


def as_sent(task: Task, ttl: float) -> Object:
    if task.place == "ended":
        lifetime = task.updated - task.created + ttl
    else:
        # It does not expire while it is unfinished, so a client is always told of time to spare.
        lifetime = ttl * (1 + max(0, 2 * (time.time() - task.created)) // ttl)
    created = iso_time(task.created)
    sent = {
        "taskId": task.id,
        "status": "input_required" if task.questions else task.status,
        "statusMessage": task.message,
        "createdAt": created,
        "lastUpdatedAt": created if task.updated == task.created else iso_time(task.updated),
        "ttlMs": int(lifetime * 1000),
        "pollIntervalMs": _POLL_MS,
        "inputRequests": task.questions or None,
        "_meta": {PROGRESS_KEY: task.progress},
    }
    if task.response:
        response = framing.decode(task.response, max_depth=1024)
        sent |= {key: response.get(key) for key in ("result", "error")}
    return framing.present(sent)
