"""A folder's text files, exported as a build exports them. The folder needs no config or weights."""

from tvm_stack.artifact.manifest import Source
from tvm_stack.checkpoints.hub import Location, SourceOptions
from tvm_stack.checkpoints.tokenizer import export_source_text


def export_text(folder, out, vocab_size, trust_remote_code=False):
    location = Location(folder, Source(str(folder), None), SourceOptions(trust_remote_code))
    return export_source_text(location, out, vocab_size)
