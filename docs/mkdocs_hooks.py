"""MkDocs hooks that give the site the directory layout of the repository.

A relative link therefore has the same target in the site and in the repository, and pages outside
`docs/` need no copy.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
EXTERNAL_PAGES = ("README.md", "models.md", "CHANGELOG.md", "benchmarks/README.md")
RELATIVE_LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\((?P<path>[^():#\s]+)(?:#[^()\s]*)?\)")
CODE_SPAN = re.compile(r"`[^`\n]+`")


def on_files(files, config):
    """Move the files of `docs/` under that prefix, and add the external pages and link targets."""
    paths = {REPOSITORY_ROOT / page for page in EXTERNAL_PAGES}
    for file in list(files):
        if file.src_dir == config.docs_dir:
            files.remove(file)
            if file.inclusion.is_included():
                paths.add(Path(file.abs_src_path).resolve())
    for page_path in [path for path in paths if path.suffix == ".md"]:
        paths.update(find_linked_files(page_path))
    for path in sorted(paths):
        source_uri = path.relative_to(REPOSITORY_ROOT).as_posix()
        files.append(
            File(source_uri, str(REPOSITORY_ROOT), config.site_dir, config.use_directory_urls)
        )
    return files


def find_linked_files(page_path):
    """Return the existing files that a page links to. MkDocs reports the missing ones."""
    links = RELATIVE_LINK.finditer(page_path.read_text("utf-8"))
    targets = [(page_path.parent / link["path"]).resolve() for link in links]
    return [path for path in targets if path.is_file() and path.is_relative_to(REPOSITORY_ROOT)]


def on_page_markdown(markdown, page, config, files):
    """Convert the constructs that work in a repository browser but not in a static site."""
    page_directory = Path(page.file.abs_src_path).parent

    def remove_directory_link(link):
        return link["text"] if (page_directory / link["path"]).is_dir() else link[0]

    lines = RELATIVE_LINK.sub(remove_directory_link, markdown).split("\n")
    return "\n".join(unescape_pipes(line) if line.startswith("|") else line for line in lines)


def unescape_pipes(table_row):
    """Remove the backslash before "|" in code spans, which Python-Markdown would display."""
    return CODE_SPAN.sub(lambda span: span[0].replace(r"\|", "|"), table_row)
