"""Running a program to its end, and saying how far the lab has come."""

import shlex
import subprocess
import time


class CommandError(Exception):
    pass


def run(*command, **options):
    """What the command prints. If it fails, the error quotes the end of its output."""
    __tracebackhide__ = True
    words = [str(word) for word in command]
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        output = (done.stdout + done.stderr)[-4000:]
        raise CommandError(f"{shlex.join(words)} exited with {done.returncode}:\n{output}")
    return done.stdout


def say(text):
    print(f"{time.strftime('%H:%M:%S')}  {text}\n", end="", flush=True)
