from datetime import date


def long_date(day: date) -> str:
    """Writes a date out, as in "March 3rd, 2026"."""
    return f"{day:%B} {day.day}th, {day.year}"
