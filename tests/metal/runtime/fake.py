"""Talks to the fake runtime inside an emulated build, as Metal-cpp does."""

import ctypes
import functools
from contextlib import contextmanager

import pytest

from fuseline import _native
from fuseline.native.device import metal_build

Word = ctypes.c_size_t
needs_emulator = pytest.mark.skipif(metal_build() != "emulated", reason="Metal is not emulated")


class Size(ctypes.Structure):
    _fields_ = (("x", Word), ("y", Word), ("z", Word))


@functools.cache
def _function(name, result):
    function = ctypes.CDLL(_native.__file__)[name]
    function.restype = result
    return function


def send(receiver, selector, *arguments):
    """A receiver is an id, or the name of a class."""
    if isinstance(receiver, str):
        receiver = _function("objc_lookUpClass", Word)(receiver.encode())
    words = (
        Word(x) if isinstance(x, int) else x for x in (receiver, selector.encode(), *arguments)
    )
    return _function("objc_msgSend", Word)(*words)


def new(name):
    return send(send(name, "alloc"), "init")


def new_device():
    return _function("MTLCreateSystemDefaultDevice", Word)()


def string(text):
    return send("NSString", "stringWithCString:encoding:", text.encode(), 4)


def description(error):
    return ctypes.string_at(send(send(error, "localizedDescription"), "UTF8String")).decode()


@contextmanager
def pool():
    opened = new("NSAutoreleasePool")
    try:
        yield
    finally:
        send(opened, "release")


def violations():
    """Those since the last call."""
    return _function("fake_take_violations", ctypes.c_char_p)().decode()


def census():
    """The objects that the client holds, such as "2 MTLBuffer, 1 MTLDevice"."""
    return _function("fake_census", ctypes.c_char_p)().decode()


@contextmanager
def counting(*selectors):
    """Gives a list, which ends up with how often each selector was sent."""
    times = _function("fake_times_sent", ctypes.c_long)
    counts = [times(selector.encode()) for selector in selectors]
    yield counts
    counts[:] = [times(x.encode()) - before for x, before in zip(selectors, counts, strict=True)]
