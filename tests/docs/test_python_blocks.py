"""The Python blocks of each page run in order."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

import pytest

from tests.docs.pages import PAGES, get_code_blocks


@pytest.mark.parametrize(
    "page", [page for page in PAGES if get_code_blocks(page, "python")], ids=lambda page: page.stem
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = module_from_spec(spec_from_file_location("page", tmp_path / "page.py"))
    monkeypatch.setitem(sys.modules, "page", module)
    for index, code in enumerate(get_code_blocks(page, "python")):
        file = tmp_path / f"block_{index}.py"  # `diagnose` quotes source lines from the file.
        file.write_text(code, "utf-8")
        exec(compile(code, file, "exec"), vars(module))
