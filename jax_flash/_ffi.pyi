from typing import Any

PROGRAM_VERSION: int
STATE_TYPE: Any
HANDLER: dict[str, Any]

def list_command_names(description: bytes) -> list[str]:
    """Decode a launch description as the handler does, and return the names of its commands."""
