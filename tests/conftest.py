import sys
from pathlib import Path

import pytest

# Tests, ranks and scripts all import a helper by its bare name.
SUPPORT = Path(__file__).parent / "support"
sys.path.insert(0, str(SUPPORT))
pytest.register_assert_rewrite("accelerator", *(file.stem for file in SUPPORT.glob("*.py")))

import process_settings  # noqa: E402, F401


@pytest.fixture(scope="module", autouse=True)
def _end_shared_ranks():
    yield
    import ranks

    ranks.end_shared_ranks()
