"""MkDocs hooks that lay the site out as the repository is, so that each link works in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"(?<=\]\()[^):#]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Serve `docs/` under that name, the README as the home page, and any linked source file."""
    manual = [file for file in files if file.src_dir == config.docs_dir]
    for file in manual:
        files.remove(file)
    names = [f"docs/{file.src_uri}" for file in manual if file.inclusion.is_included()]
    for name in ("README.md", "CHANGELOG.md", *names):
        files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))

    pages = [ROOT / page.src_uri for page in files.documentation_pages()]
    linked = {page.parent / link for page in pages for link in LINK.findall(page.read_text())}
    for source in {path.resolve() for path in linked if _is_source(path)}:
        name = source.relative_to(ROOT).as_posix()
        hidden = InclusionLevel.NOT_IN_NAV
        files.append(
            File.generated(config, f"{name}.md", content=_listing(source), inclusion=hidden)
        )
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point each link to a source file at the page that lists it."""
    folder = (ROOT / page.file.src_uri).parent
    return LINK.sub(
        lambda link: f"{link[0].rstrip('/')}.md" if _is_source(folder / link[0]) else link[0],
        markdown,
    )


def _is_source(path: Path) -> bool:
    return path.exists() and path.suffix not in (".md", ".png", ".svg")


def _listing(source: Path) -> str:
    """A page with the text of a file, or of the Python and TOML files in a folder."""
    files = [source] if source.is_file() else [*source.rglob("*.toml"), *source.rglob("*.py")]
    page = f"---\nsearch:\n  exclude: true\n---\n# {source.relative_to(ROOT).as_posix()}\n"
    for file in sorted(files):
        title = file.relative_to(ROOT).as_posix()
        page += f'\n````{file.suffix[1:] or "text"} title="{title}"\n{file.read_text()}````\n'
    return page
