"""Finds the compiled tools and the runtime's library, and runs the tools."""

import ctypes
import importlib.util
import io
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from memopt.errors import DoesNotFitError, MemoptError, NeedsPaddingError

DOES_NOT_FIT = 3
CANNOT_PACK = "rows cannot lie end to end"
SPARE_HOST_BYTES = "MEMOPT_HOST_BYTES"
_PRCTL, _SET_PARENT_DEATH_SIGNAL = ctypes.CDLL(None).prctl, 1


def _find_build() -> Path:
    return Path(os.environ.get("MEMOPT_BUILD") or Path(__file__).resolve().parents[2] / "build")


def find_library() -> Path:
    """A checkout has it in its build folder, and a wheel in this package."""
    for folder in (_find_build() / "lib", Path(__file__).parent):
        if (path := folder / "libmemopt.so").exists():
            return path
    raise MemoptError("cannot find libmemopt.so; in a checkout, run `make build`")


def find_tool(name: str) -> Path:
    """A checkout has the tools in its build folder, and a wheel puts them with its scripts."""
    packages = Path(__file__).parents[1]
    # With pip's --target and --user, the scripts are not the interpreter's.
    installed = [packages / "bin", packages / "../../../bin", Path(sysconfig.get_path("scripts"))]
    folders = [os.path.normpath(each) for each in (_find_build() / "bin", *installed)]
    if found := shutil.which(f"memopt-{name}", path=os.pathsep.join(folders + os.get_exec_path())):
        return Path(found)
    raise MemoptError(f"cannot find memopt-{name}; in a checkout, run `make build`")


def offer_cuda_libraries() -> None:
    """Tells the runtime and the tools where NVIDIA's wheels have their libraries."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else None
    folders = [str(lib) for root in roots or [] for lib in sorted(Path(root).glob("*/lib"))]
    os.environ["MEMOPT_WHEEL_LIBRARIES"] = os.pathsep.join(folders)


def end_with_parent() -> None:
    _PRCTL(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def describe_host() -> dict[str, int]:
    """What planning needs to know of this process, whose open steps give their memory back."""
    # That module needs this one.
    from memopt.runtime import library

    library.call("get_host", ctypes.byref(host := library.Host()))
    return {SPARE_HOST_BYTES: host.spare_bytes, "MEMOPT_CALLER_BYTES": host.caller_bytes}


def _start(
    name: str, arguments: Sequence[object], stdout: int | None = None, stderr: int | None = None
) -> "subprocess.Popen[bytes]":
    """The tool writes its own messages, and ends with this process, even if that is killed."""
    offer_cuda_libraries()
    line = [str(find_tool(name)), *map(str, arguments)]
    host = {} if name == "run" else describe_host()
    variables = os.environ | {key: str(size) for key, size in host.items()}
    return subprocess.Popen(
        line, stdout=stdout, stderr=stderr, env=variables, preexec_fn=end_with_parent
    )


def _check_status(name: str, status: int, cause: str = "") -> None:
    if status:
        kind = DoesNotFitError if status == DOES_NOT_FIT else MemoptError
        ending = f"signal {-status}" if status < 0 else "the error above"
        error = kind(cause if cause and status > 0 else f"memopt-{name} ended with {ending}")
        error.is_reported = status > 0
        raise error


def run_tool(name: str, *arguments: object) -> None:
    """Raises NeedsPaddingError, and prints no error, if the tool cannot pack rows as asked."""
    said = ""
    with _start(name, arguments, stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        try:
            for line in io.TextIOWrapper(process.stderr, errors="replace"):
                if f"error: {CANNOT_PACK}" in line:
                    raise NeedsPaddingError(line.partition("error: ")[2].rstrip())
                # A notebook shows this stream, and not the tool's own.
                print(line, end="", file=sys.stderr, flush=True)
                said += line
            process.wait()
        finally:
            process.kill()
    _check_status(name, process.returncode, said.partition("error: ")[2].rstrip())


@contextmanager
def read_from_tool(name: str, *arguments: object) -> Iterator[IO[bytes]]:
    """Gives the tool's standard output. The reader raises EOFError if that ends too soon."""
    with _start(name, arguments, subprocess.PIPE) as process:
        assert process.stdout is not None
        try:
            yield process.stdout
        except EOFError:
            _check_status(name, process.wait())
            raise
    _check_status(name, process.returncode)
