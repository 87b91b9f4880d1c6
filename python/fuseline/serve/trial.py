"""Compiles a request's grammar in another process first, since only a process can be stopped.

llguidance's fuel does not count the time that it takes to read a schema or a regex.
"""

import json
import signal
import subprocess
import sys
import threading

from fuseline.errors import FuselineError
from fuseline.runtime.text.grammar import STACK_BYTES
from fuseline.serve import limits

_WORKER = """
import json, signal, sys, threading
from llguidance import LLMatcher

def work():
    for line in sys.stdin:
        lark, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)

threading.stack_size(int(sys.argv[1]))
threading.Thread(target=work).start()
"""


class Trial(threading.local):
    """Each thread has a process, which ends with its input, or by the signal of its timer."""

    _process: subprocess.Popen[str] | None = None

    def check(self, lark: str) -> None:
        if self._process is None or self._process.poll() is not None:
            self._process = _start()
        assert self._process.stdin and self._process.stdout
        print(json.dumps([lark, limits.GRAMMAR_SECONDS]), file=self._process.stdin, flush=True)
        if self._process.stdout.readline():
            return
        if (status := self._process.wait()) != -signal.SIGPROF:
            raise ChildProcessError(status)
        raise FuselineError(
            "The schema, the tools or the pattern take over "
            f"{limits.GRAMMAR_SECONDS:g} s to compile. Make them smaller."
        )


def _start() -> subprocess.Popen[str]:
    command, pipe = [sys.executable, "-P", "-c", _WORKER, str(STACK_BYTES)], subprocess.PIPE
    # A session of its own keeps Ctrl-C from it.
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
