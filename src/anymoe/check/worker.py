"""The checking process. It imports PyTorch and Triton once, then forks for each target, so that the code under check is
imported afresh for each: libraries decide at import, or cache, which GPU they are on."""

import os
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from types import FrameType

import triton

from anymoe.check import recording
from anymoe.check.judge import Judge
from anymoe.check.report import Finding
from anymoe.check.subject import MissingError, Subject
from anymoe.check.torch_internals import GPU, MetaAsGpu, impersonate
from anymoe.check.triton_internals import intercept, warm_up
from anymoe.targets import TARGETS, Target


class _OutOfTime(BaseException):
    """Not an Exception, which the function under check might catch."""


def serve(connection: Connection) -> None:
    subject, names, settings = connection.recv()
    connection.send(("version", triton.__version__))
    warnings.simplefilter("ignore")
    sys.setrecursionlimit(20_000)  # a sorting network is a very deep expression
    warm_up()
    for name in names:
        if pid := os.fork():
            os.waitpid(pid, 0)
            continue
        try:
            _check(subject, TARGETS[name], settings, connection)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    connection.send(None)


def _check(subject: Subject, target: Target, settings: recording.Settings, connection: Connection) -> None:
    if cause := target.too_old(triton.__version__):
        connection.send(("unsupported", target.name, cause))
        return
    connection.send(("progress", target.name, 0))
    recorded = recording.Recording(target, settings)
    intercept(recorded)
    impersonate(target)
    stopped = _record(subject, recorded, guess=1)
    if recorded.host_reads:  # a launch that comes out the same under another guess does not depend on it
        calls, recorded.calls = recorded.calls, {}
        _record(subject, recorded, guess=1000)
        recorded.guessed = {launch for call in calls if call not in recorded.calls for launch in call}
        recorded.calls = calls
    if not stopped and not recorded.calls and not recording.refusals:
        cause = "No kernel was launched. The function must make its tensors on the device that it is given."
        stopped = "no-launch", cause
    judge = Judge(recorded, lambda share: connection.send(("progress", target.name, share)))
    kernels, findings = judge.report()
    if stopped:
        findings.append(Finding("unchecked", stopped[0], target.name, None, stopped[1]))
    connection.send(("result", target.name, kernels, findings))


def _record(subject: Subject, recorded: recording.Recording, guess: int) -> tuple[str, str] | None:
    """Runs the code under check. If it does not finish, returns the kind of finding and its message."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, recorded.settings.timeout)
    try:
        with MetaAsGpu(recorded, guess):
            if subject.generated:
                from anymoe.check.inductor import record_generated

                record_generated(subject.file, recorded)
            else:
                subject.load()(GPU)
    except _OutOfTime:
        return "timeout", f"The function did not return within {recorded.settings.timeout:g} s."
    except MissingError as error:
        return "crash", str(error)
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [x for x in frames if not x.filename.startswith((os.path.dirname(__file__) + os.sep, "<frozen"))]
        lines = traceback.format_list(theirs[:6] + theirs[6:][-6:]) + traceback.format_exception_only(error)
        return "crash", "The function raised an exception.\n" + "".join(lines).rstrip()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return None


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
