"""Lets time pass, for tests whose subject is a period or a deadline. All others wait with `eventually`."""

import time


def sleep_until(moment):
    """Returns at a Unix time that Thimble has named, such as an expiry."""
    time.sleep(max(0, moment - time.time()))


def outlast(period, *, margin):
    """Returns `margin` seconds after one of Thimble's periods, begun now, has run out."""
    time.sleep(period + margin)


def throughout(period, step, *, every):
    """Calls `step` again and again for `period` seconds, with a pause of `every` seconds after each call."""
    end = time.monotonic() + period
    while time.monotonic() < end:
        step()
        time.sleep(every)
