"""Starting Python programs as forks of one template process, which has imported torch already.

A cold start spends about three seconds on imports, and most tests start several programs. A fork
is a real process with its own streams, folder, environment and session. It differs in that:

- it shares memory with the template, so a test of how much memory a run takes starts cold;
- all of ringrl is imported, so a test of what is imported, or of a missing package, starts cold;
- it writes its metrics twice a second, so that tests which wait for them wait less.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import io
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
import types
import uuid

from ringrl.core.system.process_tree import descendants

MARK = "RINGRL_TEST"
_MARK_LENGTH = 32
_ORIGIN = "RINGRL_TEST_ORIGIN"
# Not LD_LIBRARY_PATH: importing OpenCV sets that, and every later start would be cold.
_READ_AT_IMPORT = (
    *("NUMBA_", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "LD_PRELOAD"),
    *("PYTHONHASHSEED", "PYTHONWARNINGS"),
)
_SUPPORTED = {"cwd", "env", "stdin", "stdout", "stderr", "pass_fds", "start_new_session"}
_ALSO_IMPORTED = (
    *("torch._dynamo", "torch.export._trace", "torch._export.serde.serialize"),
    *("gymnasium.envs.classic_control", "cloudpickle", "pytest"),
)
_REAP_EVERY_S = 0.02
_ColdPopen = subprocess.Popen
_requests = None
"""The socket to the template. The template's forks inherit it."""
_template_pid = None


def _import_settings(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_IMPORT)}


_SETTINGS = _import_settings(os.environ)


def _without_flags(argv):
    """Returns the arguments after the interpreter, or [] if a fork cannot run this command."""
    words = [str(word) for word in argv] if isinstance(argv, list) else []
    if words[:1] != [sys.executable]:
        return []
    while words[1] in ("-P", "-u"):
        del words[1]
    return words[1:] if words[1] in ("-m", "-c") or words[1].endswith(".py") else []


def start(argv, first="", **options):
    """Starts a program as a fork, or with `subprocess.Popen` where a fork cannot do. `first` is
    code that runs in the new process before the program, and sees this module's imports."""
    words, env = _without_flags(argv), options.get("env") or os.environ
    if words and options.keys() <= _SUPPORTED and _import_settings(env) == _SETTINGS:
        return _Fork(argv, first, **options)
    return _ColdPopen(argv, preexec_fn=(lambda: exec(first)) if first else None, **options)


class Popen(_ColdPopen):
    """Replaces `subprocess.Popen`: ringrl's own programs start warm, and all others cold."""

    def __new__(cls, argv, *more, **options):
        if _without_flags(argv)[:2] == ["-m", "ringrl.api.supervisor_process"]:
            return start(argv, **options)  # never a fork of the caller, whose state it must not see
        return super().__new__(cls)

    def __init__(self, argv, *more, **options):
        is_fork_server = _without_flags(argv)[:2] == ["-m", "ringrl.supervisor.fork_server"]
        if is_fork_server and __name__ == "__main__":  # it has to be its supervisor's child
            kept = options["pass_fds"]
            options["preexec_fn"] = functools.partial(_become, argv, options["env"], kept)
        super().__init__(argv, *more, **options)


def start_origin():
    """Starts the process that does the imports once for all of pytest's workers, which inherit
    its address. Each worker gets a fork of it as its own template."""
    if _ORIGIN in os.environ:
        return
    os.environ[_ORIGIN] = f"ringrl-tests-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{os.environ[_ORIGIN]}")
        listener.listen()
        env = os.environ | {MARK: "-" * _MARK_LENGTH}
        origin = _ColdPopen([sys.executable, "-P", __file__], stdin=listener, env=env)
    atexit.register(lambda: (origin.kill(), origin.wait()))


def start_template():
    """Starts the template, or restarts it: an in-process run kills all of pytest's children."""
    global _requests, _template_pid
    if _requests is None or (__name__ != "__main__" and select.select([_requests], [], [], 0)[0]):
        _requests = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if _requests.connect_ex(f"\0{os.environ.get(_ORIGIN)}"):
            os.environ.pop(_ORIGIN, None)
            start_origin()
            _requests.connect(f"\0{os.environ[_ORIGIN]}")
        atexit.register(_requests.close)
        _template_pid = int(_requests.recv(32))
    return _requests


def started_processes():
    return {*descendants(os.getpid()), *descendants(_template_pid)}


class _Fork:
    """The part of Popen that the tests and ringrl use."""

    def __init__(
        self, argv, first, cwd=".", env=None, pass_fds=(), start_new_session=False, **streams
    ):
        self.args, self.returncode, self.stdin, self.stdout, self.stderr = argv, *[None] * 4
        self._reply, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        with contextlib.ExitStack() as stack:
            fds = []
            for fd, name in enumerate(("stdin", "stdout", "stderr")):
                stream = streams.get(name)
                if stream == subprocess.DEVNULL:
                    stream = stack.enter_context(io.FileIO(os.devnull, "r+"))
                elif stream == subprocess.PIPE:
                    read_fd, write_fd = os.pipe()
                    ends = [open(read_fd, "rb"), open(write_fd, "wb")]  # noqa: PTH123, SIM115
                    stream = stack.enter_context(ends.pop(min(fd, 1)))
                    setattr(self, name, ends[0])
                elif stream in (None, subprocess.STDOUT):
                    stream = fd if stream is None else fds[1]
                fds.append(stream if isinstance(stream, int) else stream.fileno())
            request = [argv, os.path.realpath(cwd), dict(env or os.environ), start_new_session]
            text = json.dumps([first, *request, [0, 1, 2, *pass_fds]], default=str).encode()
            reply_fd = stack.enter_context(far_end).fileno()
            socket.send_fds(start_template(), [text], [reply_fd, *fds, *pass_fds])
        self.pid = int(self._reply.recv(32))

    def poll(self):
        with self._lock:
            if self.returncode is None and select.select([self._reply], [], [], 0)[0]:
                self.returncode = int(self._reply.recv(32, socket.MSG_PEEK))
        return self.returncode

    def wait(self, timeout=None):
        if not select.select([self._reply], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)

    def __del__(self):
        self._reply.close()


def _make_templates():
    _import_everything()
    subprocess.Popen = Popen
    listener, parent = socket.socket(fileno=0), os.pidfd_open(os.getppid())
    while parent not in select.select([listener, parent], [], [])[0]:
        from_tests, _ = listener.accept()
        credentials = from_tests.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("3i", credentials)[1] == os.getuid() and not os.fork():
            os.dup2(os.open(os.devnull, os.O_RDONLY), listener.detach())
            from_tests.send(b"%d" % os.getpid())
            _serve(from_tests)
        from_tests.close()


def _serve(from_tests):
    global _requests
    _requests, from_forks = socket.socketpair(type=socket.SOCK_SEQPACKET)
    replies = {}
    while True:
        for ready in select.select([from_tests, from_forks], [], [], _REAP_EVERY_S)[0]:
            text, fds, _, _ = socket.recv_fds(ready, 1 << 18, 16)
            if not text:
                os._exit(0)
            if not (pid := os.fork()):
                _enter(*json.loads(text), fds[0], fds[1:])
            replies[pid] = fds[0]
            for fd in fds[1:]:
                os.close(fd)
        for pid in list(replies):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                with contextlib.suppress(OSError):
                    os.write(replies[pid], b"%d" % os.waitstatus_to_exitcode(ended[1]))
                os.close(replies.pop(pid))


def _import_everything():
    gc.disable()
    for package in ("ringrl.cli", "ringrl.api", "ringrl.supervisor"):
        for module in pkgutil.walk_packages(
            importlib.import_module(package).__path__, f"{package}."
        ):
            importlib.import_module(module.name)
    for name in _ALSO_IMPORTED:
        importlib.import_module(name)
    sys.modules["ringrl.supervisor.monitor"].METRICS_EVERY_S = 0.4
    gc.freeze()


def _enter(first, argv, cwd, env, is_new_session, numbers, reply_fd, fds):
    global _requests
    if is_new_session:
        os.setsid()
    os.chdir(cwd)
    # Tests find their processes by /proc/PID/environ, which only an exec would change.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    mark = env.get(MARK, "").ljust(_MARK_LENGTH, "-").encode()
    ctypes.memmove(getenv(MARK.encode()), mark, _MARK_LENGTH)
    os.write(reply_fd, b"%d" % os.getpid())

    clear = max(numbers) + 1
    *fds, requests = (
        fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, clear) for fd in [*fds, _requests.detach()]
    )
    _requests = socket.socket(fileno=requests)
    for fd, number in zip(fds, numbers, strict=True):
        os.dup2(fd, number)
    _become(argv, env, [*numbers, requests], first)


def _become(argv, env, kept_fds, first=""):
    """Does what an exec of `argv` would. Never returns."""
    code = 1
    try:
        _start_afresh(argv, env, kept_fds)
        exec(first)
        _run(_without_flags(argv), is_path_safe="-P" in argv[1:3])
        code = 0
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
    except BaseException as error:
        code = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            ctypes.CDLL(None).fflush(None)
        if code < 0:
            signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        os._exit(code)


def _start_afresh(argv, env, kept_fds):
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept_fds}:  # noqa: PTH208
        with contextlib.suppress(OSError):
            os.close(fd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [p for p in env.get("PYTHONPATH", "").split(":") if p and p not in sys.path]
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    is_unbuffered = "-u" in argv[1:3] or bool(env.get("PYTHONUNBUFFERED"))
    encoding, _, errors = env.get("PYTHONIOENCODING", "utf-8").partition(":")
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = _text_stream(1, encoding, errors or "strict", is_unbuffered)
    sys.stderr = sys.__stderr__ = _text_stream(2, encoding, "backslashreplace", True)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    atexit._clear()
    gc.enable()


def _text_stream(fd, encoding, errors, is_unbuffered):
    raw = open(fd, "wb", 0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(raw, encoding or "utf-8", errors, None, os.isatty(fd), is_unbuffered)


def _run(words, is_path_safe):
    first = {"-m": os.getcwd(), "-c": ""}.get(words[0], os.path.dirname(os.path.realpath(words[0])))  # noqa: PTH109, PTH120
    sys.path[:0] = [] if is_path_safe else [first]
    if words[0] == "-m":
        sys.argv = words[1:]
        if not hasattr(sys.modules.get(words[1]), "__path__"):
            sys.modules.pop(words[1], None)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(words[1], "<string>", "exec"), vars(main))
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    _make_templates()
