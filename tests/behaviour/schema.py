"""Checks what a server sends against the published schema of its revision."""

import functools
import json
import os
from pathlib import Path

from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for

FOLDER = os.environ.get("MCP_SCHEMA_DIR")

RESULTS = {
    "initialize": "InitializeResult",
    "server/discover": "DiscoverResult",
    "ping": "EmptyResult",
    "logging/setLevel": "EmptyResult",
    "tools/list": "ListToolsResult",
    "tools/call": "CallToolResult",
    "prompts/list": "ListPromptsResult",
    "prompts/get": "GetPromptResult",
    "resources/list": "ListResourcesResult",
    "resources/templates/list": "ListResourceTemplatesResult",
    "resources/read": "ReadResourceResult",
    "resources/subscribe": "EmptyResult",
    "resources/unsubscribe": "EmptyResult",
    "subscriptions/listen": "SubscriptionsListenResult",
    "completion/complete": "CompleteResult",
}
ERRORS = {
    -32020: "HeaderMismatchError",
    -32021: "MissingRequiredClientCapabilityError",
    -32022: "UnsupportedProtocolVersionError",
}
# The prefix of the test server's own methods, which only the envelope can describe.
CUSTOM = "test/"


class Schema:
    def __init__(self, revision):
        self.document = json.loads(Path(FOLDER, f"{revision}.json").read_bytes())
        self.key = "$defs" if "$defs" in self.document else "definitions"
        self.types = self.document[self.key]
        self.validators = {}

    def sent_by_server(self, union, method):
        for member in self.types.get(union, {}).get("anyOf", ()):
            name = member["$ref"].rpartition("/")[2]
            if self.types[name]["properties"]["method"]["const"] == method:
                return name
        raise AssertionError(f"This revision has no {union} {method}")

    def require(self, name, value):
        assert name in self.types, f"This revision has no {name}"
        if name not in self.validators:
            schema = {**self.document, "$ref": f"#/{self.key}/{name}"}
            self.validators[name] = validator_for(schema)(schema)
        error = best_match(self.validators[name].iter_errors(value))
        assert error is None, f"Not a valid {name} at {error.json_path}: {error.message[:300]}"

    def check(self, message, asked):
        """`asked` is the method of the request that `message` answers, if it answers one."""
        if "method" in message:
            kind = "Request" if "id" in message else "Notification"
            self.require(f"JSONRPC{kind}", message)
            if not message["method"].startswith(CUSTOM):
                self.require(self.sent_by_server(f"Server{kind}", message["method"]), message)
        elif "error" in message:
            if "JSONRPCError" in self.types:
                # These schemas have no form for the answer to a message whose id is unreadable.
                self.require("JSONRPCError", {"id": 0, **message})
            else:
                self.require("JSONRPCErrorResponse", message)
            if (name := ERRORS.get(message["error"]["code"])) in self.types:
                self.require(name, message)
        else:
            self.require("JSONRPCResponse", message)
            result = message["result"]
            if result.get("resultType") == "input_required":
                self.require("InputRequiredResult", result)
            else:
                self.require("Result" if asked.startswith(CUSTOM) else RESULTS[asked], result)


load = functools.cache(Schema)


def check(revision, message, asked=None):
    if FOLDER:
        load(revision).check(message, asked)
