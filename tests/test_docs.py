"""Runs the docs' Python examples against a real server."""

import re

import pytest

from tests.programs import ROOT
from tests.servers import metric

EXAMPLES = {
    f"{page.name}-{index}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_example(server, code):
    for module in re.findall(r"^import (\w+)", code, re.MULTILINE):
        pytest.importorskip(module)
    before = metric(server, "normd_requests_total", code="OK")
    exec(code.replace("127.0.0.1:7411", server.address), {})
    assert metric(server, "normd_requests_total", code="OK") > before
