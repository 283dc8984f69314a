"""Tries a client's grammar in a child process, which runs this file.

llguidance follows references by recursion, and bounds only some of its work. A grammar can overflow its
stack, which kills the process, or keep it busy for minutes.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from queue import LifoQueue

CHILDREN = 4
CPU_SECONDS = 2
MEMORY_BYTES = 1 << 30
STACK_BYTES = 1 << 20  # half of what any thread has that meets the grammar later
MAX_FORCED_BYTES = 4096
SPECIAL_TOKEN = re.compile(r"<[^<>\s]+>")


class GrammarSandbox:
    """Any thread may use this. A child starts only when the others are busy, and ends with its parent."""

    def __init__(self) -> None:
        self.idle: LifoQueue[subprocess.Popen[str] | None] = LifoQueue()
        for _ in range(CHILDREN):
            self.idle.put(None)

    def run(self, kind: str, text: str) -> str:
        """Gives the grammar in llguidance's form, or raises a `ValueError` that says what is wrong."""
        child, answer = self.idle.get(), ""
        try:
            if child is None or child.poll() is not None:
                child = start_child()
            assert child.stdin and child.stdout
            print(json.dumps([kind, text]), file=child.stdin, flush=True)
            answer = child.stdout.readline()
        finally:
            if child and not answer:
                child.kill()
                child.communicate()
            self.idle.put(child)
        if not answer:
            raise ValueError(
                f"its references chain too deep, or it takes over {CPU_SECONDS} s or "
                f"{MEMORY_BYTES >> 30} GiB to compile"
            )
        grammar, problem = json.loads(answer)
        if problem:
            raise ValueError(problem)
        return grammar


def start_child() -> subprocess.Popen[str]:
    """In a session of its own, so that Ctrl-C reaches only the parent."""
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def answer_parent() -> None:
    os.nice(10)  # where cores are few, the running streams come first
    from llguidance import LLMatcher, LLTokenizer, grammar_from

    tokenizer = LLTokenizer("byte")
    limits = {resource.RLIMIT_STACK: STACK_BYTES, resource.RLIMIT_DATA: MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for name, limit in limits.items():
        resource.setrlimit(name, (limit, limit))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process
        try:
            grammar = grammar_from(*json.loads(line))
            problem = LLMatcher.validate_grammar(grammar)
        except (ValueError, RecursionError) as error:
            grammar, problem = "", str(error)
        if not problem:  # run it only to see what it costs, with a token that this tokenizer has
            matcher = LLMatcher(tokenizer, SPECIAL_TOKEN.sub("<[0]>", grammar), log_level=0)
            if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
                grammar = without_forcing(grammar)
            else:
                matcher.compute_bitmask()
            del matcher
        print(json.dumps([grammar, problem[:500]]), flush=True)


def without_forcing(grammar: str) -> str:
    """llguidance tokenizes all the text that a grammar forces, anew for each mask, and keeps states for all of it."""
    if grammar.lstrip().startswith("{"):
        (only,) = json.loads(grammar)["grammars"]
        grammar = only.get("lark_grammar") or f"start: %json {json.dumps(only['json_schema'])}"
    return f'%llguidance {{"no_forcing": true}}\n{grammar}'


if __name__ == "__main__":
    answer_parent()
