"""Generation through the C interface."""

import ctypes
from pathlib import Path

import fuseline


class Input(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("on_device", ctypes.c_int32),
        ("rank", ctypes.c_size_t),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
    )


FLOAT32 = 8


def from_c(path, prompt, count, config=None, **floats):
    """The reply of whichever fuseline_generate takes these arguments, or its error."""
    c = ctypes.CDLL(next(Path(fuseline._native.__file__).parent.glob("lib/libfuseline.*")))
    c.fuseline_last_error.restype = ctypes.c_char_p
    program, session, reply = ctypes.c_void_p(), ctypes.c_void_p(), []
    status = c.fuseline_load(bytes(path), b"cpu", None, ctypes.c_size_t(), ctypes.byref(program))
    assert status == 0, c.fuseline_last_error()
    assert c.fuseline_session_create(program, ctypes.byref(session)) == 0
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
    keep = callback(lambda _, token: reply.append(token) or 0)
    ids = (ctypes.c_int64 * len(prompt))(*prompt)
    arguments = session, ids, ctypes.c_size_t(len(ids)), ctypes.c_int64(count), None
    if floats:
        ((name, x),) = floats.items()
        shape = (ctypes.c_int64 * x.ndim)(*x.shape)
        given = Input(name.encode(), x.ctypes.data, FLOAT32, 0, x.ndim, ctypes.addressof(shape))
        inputs = ctypes.byref(given), ctypes.c_size_t(1)
        status = c.fuseline_generate_from(session, *inputs, *arguments[1:], config, keep, None)
    elif config:
        status = c.fuseline_generate_with(*arguments, config, keep, None)
    else:
        status = c.fuseline_generate(*arguments, keep, None)
    result = c.fuseline_last_error().decode() if status else [prompt + reply]
    c.fuseline_session_free(session)
    c.fuseline_program_free(program)
    return result
