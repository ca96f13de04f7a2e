import pytest

import distcompat
from distcompat.environment.settings import Settings, is_switched_off, read_settings
from distcompat.errors import name_ranks

pytestmark = pytest.mark.stack_independent


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("DISTCOMPAT", "maybe", "1, true, yes, on"),
        ("DISTCOMPAT_FORCE", "avg,premul", "avg, premul_sum, gather_fold"),
        ("DISTCOMPAT_SKIP", "$(everything)", "fsdp2_force_sum"),
        *(
            ("DISTCOMPAT_TIMEOUT", bad, "seconds")
            for bad in ("5m", "0", "-1", "nan", "inf", "1e99")
        ),
    ],
)
def test_a_bad_value_gets_an_error_that_lists_the_good_ones(monkeypatch, variable, value, advice):
    monkeypatch.setenv(variable, value)
    with pytest.raises(distcompat.SettingsError, match=advice) as caught:
        distcompat.install()
    assert f"{variable}={value!r}" in str(caught.value)
    assert not distcompat.report().installed


def test_a_fallback_cannot_be_both_forced_and_skipped(monkeypatch):
    monkeypatch.setenv("DISTCOMPAT_FORCE", "avg")
    monkeypatch.setenv("DISTCOMPAT_SKIP", "avg")
    with pytest.raises(distcompat.SettingsError, match="both name avg"):
        distcompat.install()


def test_values_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("DISTCOMPAT", " Off\r")
    monkeypatch.setenv("DISTCOMPAT_FORCE", " AVG, widen,\r")
    monkeypatch.setenv("DISTCOMPAT_SKIP", "")
    monkeypatch.setenv("DISTCOMPAT_TIMEOUT", "2.5\r")
    assert is_switched_off()
    assert read_settings() == Settings(2.5, frozenset({"avg", "widen"}))


def test_many_ranks_are_named_briefly():
    assert name_ranks([7, 0, 1, 2, 9, 10]) == "ranks 0-2, 7, 9, 10"
    assert name_ranks(range(0, 100_000, 2)).endswith("30, ... (50000 in all)")
