"""Runs the launcher's command, forwards signals to it, and exits with the command's status or signal.

Usage: supervisor.py STARTUP_FOLDER RECIPE COMMAND...

This script runs under `python -I -S`, so it may import only the standard library. RECIPE is empty if the user
gave none. A process that takes the recipe writes to a temporary file, the receipt, and the supervisor reports
an error if the receipt is still empty at the end.
"""

import os
import signal
import sys
import tempfile

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
# Linux's SI_KERNEL, the `si_code` of the signals that a terminal sends.
_FROM_TERMINAL = 0x80
_NO_TAKER = (
    "the command set up neither Prime-RL's trainer nor its sampler on this machine. For a dry run, leave "
    "--recipe out. For transformers or vLLM, leave it out too, and name the recipe in experts_implementation "
    "or quantization."
)


def _status_of(command: list[str], environment: dict[str, str]) -> int:
    """Runs the command. Returns its exit status, or the negated number of the signal that killed it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    # Python ignores these two signals, and the command would inherit that unless they are reset.
    defaults = signal.SIGPIPE, signal.SIGXFSZ
    try:
        child = os.posix_spawnp(command[0], command, environment, setsigmask=mask, setsigdef=defaults)
    except OSError as error:
        print(f"prime-kernels: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    while True:
        received = signal.sigwaitinfo(_AWAITED)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        # The terminal sends Ctrl-C and Ctrl-\ to the command too, and a second copy from us would cut the
        # command's clean-up short. A hangup may reach only this process, so SIGHUP is always forwarded.
        elif received.si_code != _FROM_TERMINAL or received.si_signo == signal.SIGHUP:
            os.kill(child, received.si_signo)


def main(startup: str, recipe: str, *command: str) -> int:
    path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    with tempfile.NamedTemporaryFile(prefix="prime-kernels-") as receipt:
        ours = {
            "PYTHONPATH": path,
            "PRIME_KERNELS_RUN_RECIPE": recipe,
            "PRIME_KERNELS_RUN_RECEIPT": receipt.name,
        }
        status = _status_of(list(command), os.environ | ours)
        if recipe and not receipt.read():
            # A command that failed has printed the cause itself, and advice from us would only mislead.
            cause = "the command failed or was stopped first." if status else _NO_TAKER
            print(f"prime-kernels: nothing took the recipe, since {cause}", file=sys.stderr)
            status = status or 1
    # Die of the same signal as the command, so that our parent sees what happened.
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
