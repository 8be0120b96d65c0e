import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "docs" / "write_operators.py"


def test_the_page_is_current():
    script = runpy.run_path(str(SCRIPT))
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["page"](), "run `python docs/write_operators.py`"
