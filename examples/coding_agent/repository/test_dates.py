from datetime import date

from dates import long_date


def test_days_get_their_ordinal_suffix():
    assert [long_date(date(2026, 3, day)) for day in (1, 3, 4, 11, 22)] == [
        "March 1st, 2026",
        "March 3rd, 2026",
        "March 4th, 2026",
        "March 11th, 2026",
        "March 22nd, 2026",
    ]
