"""MkDocs hooks that bring files from outside `docs/` into the site.

The manual's links are written for a repository host, so they may lead to any file of the repository. The
README, the changelog and the contributing guide become pages. Any other linked file becomes a page that
lists its text.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
# Code is matched first, so that something like `f[0](x)` in it is not taken for a link.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?![a-z]+:)(?P<target>[^)#\s]+)", re.DOTALL)


def site_path(path):
    """Where a file of the repository is in the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    # With its dot, a name such as README.md would be taken for a folder's index.
    return PAGES.get(path) or f"source/{path.replace('.', '-')}.md"


def repository_path(page):
    return next((path for path, name in PAGES.items() if name == page.src_uri), f"docs/{page.src_uri}")


def resolved(target, page):
    """The path in the repository to which a page's link leads."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(repository_path(page)), target))


def listing(path):
    language = Path(path).suffix.removeprefix(".")
    text = (ROOT / path).read_text(encoding="utf-8")
    return f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n````{language}\n{text}\n````\n"


def on_files(files, config):
    for path, name in PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / path)))
    linked = {
        resolved(match["target"], page)
        for page in files.documentation_pages()
        for match in CODE_OR_LINK.finditer(page.content_string)
        if match["target"]
    }
    for path in sorted(linked):
        # A link to a missing file gets no page, and so fails the strict build.
        if site_path(path).startswith("source/") and (ROOT / path).is_file():
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, site_path(path), content=listing(path), inclusion=hidden))
    return files


def on_page_markdown(markdown, page, **_):
    def relinked(match):
        if not match["target"]:
            return match[0]
        target = site_path(resolved(match["target"], page.file))
        return "](" + posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    return CODE_OR_LINK.sub(relinked, markdown)
