"""FastMCP with its Tasks extension. It is told of Redis in mcpwire's variable."""

import os
import sys

import fastmcp
from fastmcp import FastMCP
from fastmcp_tasks import TasksExtension

from benchmarks import servers

fastmcp.settings.telemetry_mode = "off"
fastmcp.settings.check_for_updates = "off"
fastmcp.settings.log_level = "WARNING"

server = FastMCP("bench", dereference_schemas=False)
# By default it runs 10 at once, and the others would cost it more polls.
server.add_extension(TasksExtension(url=os.environ["MCPWIRE_REDIS"], concurrency=64))
server.tool(servers.echo, output_schema=None)
server.tool(servers.echo, name="echo_later", output_schema=None, task=True)

if __name__ == "__main__":
    servers.serve(server.http_app(json_response=servers.JSON_REPLIES), sys.argv[2])
