"""The driver for `serve`: from a socket to HTTP's rules and back, with no ASGI between them.

It takes the usual requests itself, and passes each unusual one, as it came, to uvicorn's protocol.
"""
