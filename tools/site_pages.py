"""MkDocs hooks that add the README, the changelog and the examples to the site, so none is copied.

The pages link to each other as the files lie in the repository. The site's links follow from those.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {
        page: (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        for page, source in {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}.items()
    }
    for path in ROOT.glob("examples/*.py"):
        code = path.read_text("utf-8")
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{code}```\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = markdown.replace("](../CHANGELOG.md)", "](CHANGELOG.md)")
    return re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)
