"""Starts tvmstack from the bundle that this file stands at the top of.

It checks the machine first, so it keeps to what every Python 3 can parse.
"""

# ruff: noqa: PTH103, PTH111, PTH118, PTH123, UP032

import importlib
import json
import os
import sys

ISOLATED = ["-I", "-S"]  # no PYTHONPATH, no site-packages, and not the current folder
IDENTITY = "import sys; print(sys.implementation.name, '%d.%d' % sys.version_info[:2] + sys.abiflags)"


def find_python(version: str) -> "str | None":
    """Each candidate is run, since a version manager's stand-in may be on the PATH and not work."""
    import subprocess

    for folder in filter(None, os.get_exec_path()):
        program = os.path.join(folder, "python" + version)
        try:
            command = [program] + ISOLATED + ["-c", IDENTITY]  # noqa: RUF005
            said = subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError):
            continue
        if said.decode().split() == ["cpython", version]:
            return program
    return None


def machine_obstacle(machine: str, glibc: str) -> "str | None":
    import platform

    system, found = platform.system(), platform.machine()
    if (system, found) != ("Linux", machine):
        remedy = "Make one with `tvmstack bundle --platform linux-{}`.".format(found)
        if system != "Linux" or found not in ("x86_64", "aarch64"):
            remedy = "There are no bundles for this machine."
        return "This bundle is for Linux on {}, and this is {} on {}. {}".format(
            machine, system, found, remedy
        )
    if sys.maxsize < 2**32:
        return "This bundle needs a 64-bit Python, and {} is 32-bit. Install one.".format(sys.executable)
    try:
        version = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1]
    except (IndexError, OSError, ValueError):
        return (
            "This bundle needs glibc {} or later, and this Python uses another C library, such as musl. "
            "Use a system with glibc, such as Debian."
        ).format(glibc)
    if int(version.split(".")[1]) < int(glibc.split(".")[1]):
        return (
            "This bundle needs glibc {} or later, and this machine has {}. "
            "Use a newer system, or try `tvmstack bundle --platform manylinux_2_{}_{}`."
        ).format(glibc, version, version.split(".")[1], machine)
    return None


def choose_python(needed: str) -> None:
    """Returns only in an isolated Python of that version."""
    found = "{}.{}".format(*sys.version_info) + getattr(sys, "abiflags", "").strip("m")
    if sys.implementation.name != "cpython":
        found += " ({})".format(sys.implementation.name)
    if found == needed and sys.flags.no_site and sys.flags.isolated:
        return
    named = os.environ.get("TVMSTACK_PYTHON")
    program = sys.executable if found == needed else None if named else find_python(needed)
    if not program:
        remedy = "Install python{}, or name it in TVMSTACK_PYTHON".format(needed)
        if sys.version_info >= (3, 11) and found.replace(".", "").isdigit():
            remedy += ", or make a bundle with `--python {}`".format(found)
        sys.exit(
            "Error: This bundle needs Python {}, and {} is {}. {}.".format(
                needed, sys.executable, found, remedy
            )
        )
    os.execv(program, [program] + ISOLATED + sys.argv)  # noqa: RUF005


def check_libraries() -> None:
    """Checks for the libraries that wheels take for granted, and a very small system may lack."""
    import ctypes

    for name, package in (("libstdc++.so.6", "libstdc++6"), ("libz.so.1", "zlib1g")):
        try:
            ctypes.CDLL(name)
        except OSError:
            sys.exit("Error: This bundle needs {}. Install it; Debian's is {}.".format(name, package))


def cache_bytecode(digest: str) -> None:
    """Caches bytecode for a bundle that was made without any."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(cache, "tvmstack", "bytecode", digest)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        sys.stderr.write(
            "Warning: Each start is slow, as there is nowhere to keep bytecode ({}). "
            "Set XDG_CACHE_HOME to a folder that can be written.\n".format(error)
        )
    else:
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False


def main() -> None:
    top, program = os.path.split(os.path.realpath(__file__))
    damaged = "Error: {} is not a whole bundle ({}). Copy all of it again; link to its `tvmstack` if need be."
    try:
        with open(os.path.join(top, "bundle.json"), encoding="utf-8") as file:
            about = json.load(file)
        obstacle, python = machine_obstacle(about["machine"], about["glibc"]), about["python"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(damaged.format(top, error))
    if obstacle:
        sys.exit("Error: " + obstacle)
    choose_python(python)
    sys.dont_write_bytecode = True
    if not about["bytecode"]:
        cache_bytecode(about["digest"])
    packages = os.path.join(top, "lib")
    sys.path.append(packages)
    # This shields any Python that this one starts.
    for name in [name for name in os.environ if name.startswith("PYTHON")]:
        del os.environ[name]
    os.environ.update(PYTHONPATH=packages, PYTHONNOUSERSITE="1", PYTHONDONTWRITEBYTECODE="1")
    os.environ["TVM_USE_RUNTIME_LIB"] = "1"
    try:
        check_libraries()
        importlib.import_module(about["programs"].get(program, "tvm_stack.cli.bundled")).main()
    except ImportError as error:
        if (error.name or "").lstrip("_").partition(".")[0] in sys.stdlib_module_names:
            lack = "Error: {} lacks {}, of Python's standard library. Install all of Python."
            sys.exit(lack.format(sys.executable, error.name))
        sys.exit(damaged.format(top, error))


if __name__ == "__main__":
    main()
