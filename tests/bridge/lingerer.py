"""A session-era server that logs for a call long after its reply: during the next request."""

import json
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


left = []
for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    while left:
        send(method="notifications/message", params={"level": "info", "data": left.pop()})
    result = {"tools": [], "content": []}
    if request["method"] == "initialize":
        result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "logging": {}}}
    elif request["method"] == "tools/call":
        left.append(request["params"]["arguments"]["word"])
    send(id=request["id"], result=result)
