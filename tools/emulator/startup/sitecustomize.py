"""Python runs this as it starts, when `process.environment` has put this folder on PYTHONPATH."""

from tools.emulator import inherited

inherited.install()
