"""The code in the README and the manual. It imports nothing that has to be installed."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S))


README = code_of("README.md")
README_OUTPUT = "[1 0]\n"
