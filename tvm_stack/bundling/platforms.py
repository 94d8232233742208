"""The machine that a bundle is for, and the wheels that run there."""

import platform
import re
import sys
from dataclasses import dataclass

from packaging import tags

from tvm_stack.errors import BuildError

_MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "x64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_SPELLING = re.compile(
    rf"(?:linux_|manylinux_2_(?P<glibc>\d\d)_)?(?P<machine>{'|'.join(_MACHINES)})"
    r"(?:_v8)?(?:(?:_unknown|_pc)?_linux(?:_gnu)?)?"
)
_OLDEST_PYTHON = 11
# Minor versions of glibc: a wheel's tag names the oldest that it runs on.
_NAMED_GLIBCS = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}
_OLDEST_GLIBC, _NEWEST_GLIBC = 5, 50


@dataclass(frozen=True)
class Platform:
    """Linux with glibc, and CPython."""

    machine: str
    python: str
    glibc: int = _NEWEST_GLIBC  # the newest that a package may need

    def __str__(self) -> str:
        glibc = f" with glibc 2.{self.glibc}" if self.glibc != _NEWEST_GLIBC else ""
        return f"Python {self.python} on Linux {self.machine}{glibc}"

    @property
    def wheel_platforms(self) -> dict[str, int]:
        """Each tag and its glibc. The oldest come first, so that pip takes the most portable wheel."""
        glibcs = _NAMED_GLIBCS | {f"manylinux_2_{n}": n for n in range(_OLDEST_GLIBC, self.glibc + 1)}
        ordered = sorted(glibcs.items(), key=lambda pair: pair[1])
        return {f"{name}_{self.machine}": glibc for name, glibc in ordered if glibc <= self.glibc}

    @property
    def markers(self) -> dict[str, str]:
        return {
            "extra": "",
            "implementation_name": "cpython",
            "implementation_version": f"{self.python}.0",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": f"{self.python}.0",
            "python_version": self.python,
            "sys_platform": "linux",
        }

    def glibc_needed(self, wheel: str) -> int | None:
        """Reads a WHEEL file. None means that it does not run here, or only where it was compiled."""
        version, glibcs = (3, int(self.python[2:])), self.wheel_platforms
        abi = f"cp3{version[1]}"
        taken = {*tags.cpython_tags(version, [abi], glibcs), *tags.compatible_tags(version, abi, glibcs)}
        offered = {tag for line in re.findall(r"^Tag: (\S+)", wheel, re.M) for tag in tags.parse_tag(line)}
        return min((glibcs.get(tag.platform, 0) for tag in offered & taken), default=None)


def choose_platform(name: str | None = None, python: str | None = None) -> Platform:
    """Parses --platform and --python. The defaults are this machine's."""
    spelled = f"{platform.system()}-{platform.machine()}" if name is None else name
    plain = re.sub(r"[-/]", "_", spelled.strip().lower()).replace("manylinux2014", "manylinux_2_17")
    if not (found := _SPELLING.fullmatch(plain)):
        raise BuildError(
            f"There are no bundles for the platform {spelled!r}: they are for Linux with glibc. "
            "Give --platform linux-x86_64 or linux-aarch64."
        )
    python = "{}.{}".format(*sys.version_info) if python is None else str(python)
    version = re.fullmatch(r"(?:c?python|cp|py)?3\.?([1-9]\d)(?:\.\d+)?", python.strip().lower())
    if not version or int(version[1]) < _OLDEST_PYTHON:
        raise BuildError(
            f"--python {python} is not a version that tvmstack runs on. "
            f"Give 3.{_OLDEST_PYTHON} or later, such as 3.12."
        )
    return Platform(_MACHINES[found["machine"]], f"3.{version[1]}", int(found["glibc"] or _NEWEST_GLIBC))
