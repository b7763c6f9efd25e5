"""The server logs one JSON object to a line, on standard error. So no text can pass for another line."""

import json
import logging
import os
from datetime import UTC, datetime


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps(
            {"time": time, "level": record.levelname, "pid": record.process, "message": super().format(record)}
        )


def set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_AsJson())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("normd").setLevel(logging.WARNING if os.environ.get("NORMD_QUIET") else logging.INFO)
