"""What the requests of the extension have in common, on a server and on the bridge."""

from mcpwire._protocol import tasks
from mcpwire._protocol.codes import bad_params
from mcpwire._protocol.headers import check_name
from mcpwire._protocol.methods import TASK_METHODS
from mcpwire._protocol.revisions import CAPABILITIES_KEY
from mcpwire._server.request import Request


def takes_tasks(request: Request) -> bool:
    return request.revision.stateless and tasks.is_declared(request.meta.get(CAPABILITIES_KEY))


def task_id_in(request: Request) -> str:
    """Also does what the dispatcher and the transport do for a method of the core protocol."""
    if not takes_tasks(request):
        raise tasks.not_declared(request.method)
    request.row = TASK_METHODS[request.method]
    if type(task_id := request.params.get("taskId")) is not str:
        raise bad_params('"taskId" must be a string')
    if request.source.mirrored:
        check_name(request.source.headers, task_id)
    return task_id
