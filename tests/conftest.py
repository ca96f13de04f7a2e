import sys
from pathlib import Path

import pytest

# Tests, ranks and scripts all import a helper by its bare name.
SUPPORT = Path(__file__).parent / "support"
sys.path.insert(0, str(SUPPORT))
pytest.register_assert_rewrite("accelerator", *(file.stem for file in SUPPORT.glob("*.py")))

import process_settings  # noqa: E402, F401
import stacks  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--stack", choices=list(stacks.STACKS), help="run only the tests marked for this stack"
    )


def pytest_collection_modifyitems(config, items):
    stack, kept, others = config.getoption("--stack"), [], []
    for item in items:
        is_marked = stack in _stacks_of(item)
        (kept if is_marked or not stack else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept


def _stacks_of(item):
    marker = item.get_closest_marker("stacks")
    try:
        return stacks.named_by(marker.args if marker else ())
    except ValueError as error:
        raise pytest.UsageError(f"{item.nodeid}: {error}") from None


@pytest.fixture(scope="module", autouse=True)
def _end_shared_ranks():
    yield
    import ranks

    ranks.end_shared_ranks()
