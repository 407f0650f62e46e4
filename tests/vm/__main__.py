"""`make test-vm`: check, build, and run pytest in namespaces that end when this process does."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys

from tests.support.tools import tool
from tests.vm import needs
from tests.vm.commands import say
from tests.vm.folders import HOME, LOGS, SCRATCH, empty
from tests.vm.host import ISOLATED


def contained(*arguments, network):
    """Run Python as the only job of a new PID namespace, and return its exit status.

    The kernel kills all of a namespace with its first process. That one is killed with unshare,
    and unshare with us, so not even SIGKILL leaves a guest or a mount behind.
    """
    namespaces = ["--mount", "--pid", "--mount-proc", *([] if network else ["--net"])]
    command = ["setpriv", "--pdeathsig=KILL", "unshare", "--fork", "--kill-child", *namespaces]
    # tini reaps daemons, without which libvirt would wait for a dead guest to end.
    command += [tool("tini"), "--", sys.executable, *arguments]
    environment = os.environ | {"TMPDIR": str(SCRATCH), ISOLATED: "1"}
    return subprocess.run(command, env=environment, check=False).returncode


def main(pytest_arguments):
    if unmet := needs.unmet():
        sys.exit("\n  - ".join(["The lab needs:", *unmet]))
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"Another run is using {HOME}. Wait for it, or set VM_LAB to another folder.")
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        empty(LOGS)
        empty(SCRATCH)
        say(f"the lab's folder is {HOME}")
        try:
            return contained("-m", "tests.vm.build", network=True) or contained(
                "-m", "pytest", "tests/vm", "--capture=no", *pytest_arguments, network=False
            )
        except KeyboardInterrupt:
            return 130
        finally:
            shutil.rmtree(SCRATCH, ignore_errors=True)
            say(f"the logs and consoles are in {LOGS}")


sys.exit(main(sys.argv[1:]))
