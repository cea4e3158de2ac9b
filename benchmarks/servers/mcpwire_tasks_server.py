"""mcpwire with a task, with default settings. Redis comes from the environment."""

import sys

from benchmarks import servers
from mcpwire import Server

server = Server("bench")
server.add_tool(servers.echo, structured_output=False)
server.add_tool(servers.echo, name="echo_later", structured_output=False, task=True)

if __name__ == "__main__":
    server.serve(host="127.0.0.1", port=int(sys.argv[2]))
