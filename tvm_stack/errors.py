"""Errors meant for users. Each message says what was found, what was needed, and the remedy."""


class TvmStackError(Exception):
    """The command line prints these as one message, without a traceback."""


class SourceError(TvmStackError):
    """A checkpoint cannot be found or read."""


class UnsupportedModelError(TvmStackError):
    """A model does something that the compiled graph would not reproduce."""


class BuildError(TvmStackError):
    """A build cannot go on: a bad option, profile, toolchain or output folder."""


class OldToolchainError(BuildError):
    """A compiler that is installed is too old for one profile. It may do for others."""


class ArtifactError(TvmStackError):
    """An artifact is missing, damaged, or of a version that this release cannot read."""


class TrustError(ArtifactError):
    """An artifact lacks the signature of a trusted key, or a key cannot be used."""


class DeviceError(TvmStackError):
    """No device here can run the artifact as asked."""


class KernelError(DeviceError):
    """A library's kernels are wrong, fault or hang on this device."""


class RequestError(TvmStackError, ValueError):
    """A prompt or a setting is invalid. `field` names it as the caller spelled it."""

    code: str | None = None  # OpenAI's name for the error, where clients act on it

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(RequestError):
    """A prompt leaves no room in the context for an answer."""

    code = "context_length_exceeded"


class GenerationError(TvmStackError):
    """A valid request failed while it ran."""


class FormatError(GenerationError):
    """An answer cannot go on in the format that its request asks for."""


def first_line(error: BaseException) -> str:
    """Gives the first line of another library's error for a message of ours, with what a colon announces."""
    line, _, rest = str(error).strip().partition("\n")
    if line.rstrip().endswith(":"):
        line = line.rstrip() + " " + rest.strip().partition("\n")[0].partition(". ")[0]
    line = line.rstrip(".: ")
    return (line if len(line) <= 300 else line[:297] + "...") or type(error).__name__
