"""The docs' pages and their fenced code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def get_code_blocks(page, language):
    """Return the page's blocks in `language`, except those marked with `<!-- not run -->`."""
    pattern = rf"^(<!-- not run -->\n)?```{language}\n(.*?)^```"
    return [
        code for skipped, code in re.findall(pattern, page.read_text("utf-8"), re.M | re.S) if not skipped
    ]
