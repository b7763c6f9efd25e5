"""Bearer tokens: what one may be, and how a file holds them. No message quotes one."""

from normd.wire.errors import InvalidArgumentError

METADATA_KEY, PREFIX = "authorization", "Bearer "


def check_token(token: object, source: str) -> None:
    if not (isinstance(token, str) and token and all("!" <= character <= "~" for character in token)):
        raise InvalidArgumentError(f"{source} must be a token: printable ASCII, with no spaces")


def parse_tokens(content: bytes, source: str) -> list[str]:
    """A file's tokens, one to a line."""
    lines = [line.strip() for line in content.decode("utf-8-sig", "replace").splitlines()]
    for number, line in enumerate(lines, 1):
        if line:
            check_token(line, f"line {number} of {source}")
    if not any(lines):
        raise InvalidArgumentError(f"{source} is empty; it must have a token on each line")
    return [line for line in lines if line]
