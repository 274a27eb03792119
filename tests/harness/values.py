"""Brings results into shapes that a test can compare."""

import hashlib

MIB = 1 << 20


def pick(mapping, *keys):
    return tuple(mapping.get(key) for key in keys)


def fields(message, *names):
    return {name: getattr(message, name) for name in names}


def sha256(data):
    return hashlib.sha256(data).hexdigest()
