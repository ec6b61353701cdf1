"""A wheel contains every package of the source tree."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    source = ROOT / "src"
    expected = {".".join(path.parent.relative_to(source).parts) for path in source.rglob("*.py")}
    assert set(listed) == expected | {"hierloss.configs"}
