"""A stdio server with one resource and no tools. Its argument names how it is odd."""

import json
import sys

oddity, reads = sys.argv[1], 0
RESULTS = {"ping": {}, "resources/read": {"contents": []}}
if oddity == "stateless":
    RESULTS["server/discover"] = {"supportedVersions": ["2026-07-28"]}
else:
    RESULTS["initialize"] = {"protocolVersion": "2025-06-18"}
if oddity == "newer":
    RESULTS["server/discover"] = {"supportedVersions": ["2099-01-01"]}

for line in sys.stdin:
    message = json.loads(line)
    method = message["method"]
    reads += method == "resources/read"
    if "id" not in message or (oddity, method) == ("silent", "server/discover"):
        continue
    if (oddity, reads) == ("forgetful", 2):
        continue
    unknown = {"error": {"code": -32601, "message": "Method not found"}}
    reply = {"result": RESULTS[method]} if method in RESULTS else unknown
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
