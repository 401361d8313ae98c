"""MkDocs hooks that let one set of Markdown files serve both the repository and the built site.

The README becomes the site's home page. Any other file outside docs/ that a page links to becomes a page too: Markdown
as it is, and source code as a listing. So the links are written as paths in the repository, and the site needs nothing
from the network.
"""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
NAMED = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
# Code is matched too, so that something like `x[0](y)` is passed over.
LINK = re.compile(r"(?ms)^ *```.*?^ *```$|`[^`\n]*`|\]\((?!\w+:)(?P<path>[^\s)#]+)")

_origins: dict[str, str] = {}  # for each page of the site that is Markdown in the repository, its path there


def _uri(path: str) -> str:
    """Where a file of the repository is on the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return NAMED.get(path) or f"source/{path.lstrip('.')}.md"  # web servers may hide a folder that starts with a dot


def _target(origin: str, link: re.Match[str]) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(origin), link["path"]))


def _links(origin: str) -> list[str]:
    return [_target(origin, link) for link in LINK.finditer((ROOT / origin).read_text("utf-8")) if link["path"]]


def _listing(path: str) -> str:
    language, code = Path(path).suffix.lstrip("."), (ROOT / path).read_text("utf-8")
    return f"---\nsearch:\n  exclude: true\n---\n\n# `{path}`\n\n``````{language}\n{code}``````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _origins.clear()
    _origins.update({file.src_uri: f"docs/{file.src_uri}" for file in files.documentation_pages()})
    waiting = [*NAMED, *[path for origin in _origins.values() for path in _links(origin)]]
    while waiting:
        path = waiting.pop()
        uri = _uri(path)
        if files.get_file_from_path(uri) or not (ROOT / path).is_file():  # MkDocs reports a link to a missing file
            continue
        if path.endswith(".md"):
            content, _origins[uri] = (ROOT / path).read_text("utf-8"), path
            waiting += _links(path)
        else:
            content = _listing(path)
        inclusion = InclusionLevel.INCLUDED if path in NAMED else InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, uri, content=content, inclusion=inclusion))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    if uri not in _origins:
        return markdown

    def moved(link: re.Match[str]) -> str:
        if not link["path"]:
            return link[0]
        return "](" + posixpath.relpath(_uri(_target(_origins[uri], link)), posixpath.dirname(uri) or ".")

    return LINK.sub(moved, markdown)
