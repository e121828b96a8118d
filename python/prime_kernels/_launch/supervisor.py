"""Runs the command, passes signals on to it, and ends as it did. It needs only the standard library.

supervisor.py STARTUP_FOLDER RECIPE COMMAND...
"""

import os
import signal
import sys
import tempfile

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
# Linux's SI_KERNEL, which marks the signals that a terminal sends.
_FROM_TERMINAL = 0x80


def _status_of(command: list[str], environment: dict[str, str]) -> int:
    """Returns the exit status, or minus the signal that ended the command."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    # Python ignores these two, and the command would inherit that.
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
        # A key reaches the command by itself, and a second Ctrl-C would cut its clean-up short.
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
            print(
                "prime-kernels: nothing took the recipe, since the command set up neither Prime-RL's trainer "
                "nor its sampler on this machine. For transformers or vLLM, leave --recipe out, and name the "
                "recipe in experts_implementation or quantization.",
                file=sys.stderr,
            )
            status = status or 1
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
