"""Generation through the C interface."""

import ctypes
from pathlib import Path

import fuseline


def from_c(path, prompt, count, config=None):
    """The reply of fuseline_generate, or with a config of fuseline_generate_with; or its error."""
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
    if config:
        status = c.fuseline_generate_with(*arguments, config, keep, None)
    else:
        status = c.fuseline_generate(*arguments, keep, None)
    result = c.fuseline_last_error().decode() if status else [prompt + reply]
    c.fuseline_session_free(session)
    c.fuseline_program_free(program)
    return result
