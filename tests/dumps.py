"""Dumps of which a test reads only the generated code."""

from unittest import mock

from tvm_stack.compiler.pipeline import PassRunner


def passes_only_in(*folders):
    """In any other folder of a dump, the IR after each pass is left out: it takes 4 to 8 s a library."""
    usual = PassRunner.record

    def record(self, mod, name):
        if self.dump and self.dump.name in folders:
            usual(self, mod, name)
        elif self.dump:
            self.dump.mkdir(parents=True, exist_ok=True)

    return mock.patch.object(PassRunner, "record", record)
