"""MkDocs hooks that add the README, the changelog and the launch scripts to the site.

The pages link to each other by their paths in the repository, so that they also work on GitHub.
"""

import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    outside = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE")]
    for path in [*outside, *filter(Path.is_file, (ROOT / "launch").iterdir())]:
        name = path.relative_to(ROOT).as_posix().replace("README.md", "index.md")
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = markdown.replace("](docs/", "](").replace("](../README.md", "](index.md")
    for name in "launch/", "CHANGELOG.md", "CONTRIBUTING.md":
        markdown = markdown.replace(f"](../{name}", f"]({name}")
    return markdown


class FenceExamples(griffe.Extension):
    """Shows the `Example:` that ends a docstring as code. It would otherwise be read as Markdown."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring and "```" not in (text := obj.docstring.value):
            fenced = rf"\1    ```{'pycon' if '>>>' in text else 'python'}\n\2\n    ```"
            obj.docstring.value = re.sub(r"(?ms)^(Example:\n)(.*)", fenced, text)
