import logging

logger = logging.getLogger("mcpwire")
