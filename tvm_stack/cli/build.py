"""tvmstack build"""

import time
from typing import Any

import click

from tvm_stack import api
from tvm_stack.artifact.weights import KV_DTYPES
from tvm_stack.cli.common import refuse_flags, trust_option
from tvm_stack.formats import CHOICES
from tvm_stack.support.terminal import write_result

_OWN_TEXT = "\0"  # what a bare --calibrate gives; no argument can hold it


@click.command()
@click.argument("model", default=api.DEFAULT_MODEL)
@click.option(
    "--target",
    "targets",
    multiple=True,
    help="A name from `tvmstack targets` or a profile's path; repeatable. Default: what this machine has, "
    "and the targets of an artifact that -o replaces.",
)
@click.option(
    "--quant",
    type=click.Choice(list(CHOICES)),
    help="The weights' format. Default: q8, a quantized source's own, or f32 for a tensor model.",
)
@click.option(
    "--keep",
    metavar="PATTERN=FORMAT",
    multiple=True,
    help="Another format for the matrices so named, such as o_proj=q8; repeatable, and the last match wins.",
)
@click.option(
    "--size",
    metavar="SIZE",
    help="The most that the artifact may take, such as 250MB. What loses most at q4 is raised to q8.",
)
@click.option(
    "--calibrate",
    metavar="[FILE]",
    is_flag=False,
    flag_value=_OWN_TEXT,
    help="A text to fit the rounding to, like the model's input. Without FILE, the model writes one. "
    "Default: for q4 and up to 9 billion parameters, a short one of the model's.",
)
@click.option("--no-calibrate", is_flag=True, help="Round without any text, which is quicker and loses more.")
@click.option(
    "--calibration-tokens",
    type=int,
    metavar="N",
    help="The most tokens to take from that text. Default: 8192.",
)
@click.option(
    "--kv",
    type=click.Choice(list(KV_DTYPES)),
    help="The KV cache's format. Default: f16, or f32 with --quant f32.",
)
@click.option(
    "--tensor-parallel",
    type=int,
    metavar="N",
    help="Split a language model among N devices, each with its own process.",
)
@click.option(
    "--variants",
    type=click.Choice(["none", "few", "many"]),
    help="How many forms of each matmul and attention kernel a device may choose from. Default: few, "
    "or as ARTIFACT has.",
)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    help="The artifact to write or replace. Default: a folder under artifacts/.",
)
@click.option("--dump", metavar="DIR", help="Write the IR after each pass, and the generated code.")
@click.option(
    "--task",
    type=click.Choice(["generate", "embed", "rerank", "tensor"]),
    help="What the model is for; tensor is one forward pass. Default: what its files say.",
)
@click.option(
    "--language-model-only", is_flag=True, help="Leave out the towers that read pictures and sound."
)
@click.option("--revision", help="The branch, tag or commit of a Hugging Face id. Default: main.")
@click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the model.")
@click.option("--lora", metavar="DIR", help="A PEFT adapter to merge into the weights.")
@click.option(
    "--draft-head",
    metavar="DIR|none",
    help="An EAGLE or EAGLE-3 head to guess tokens with. Default: the checkpoint's own MTP head, if any.",
)
@click.option(
    "--rope-scaling",
    metavar="JSON",
    help='Replaces the RoPE scaling of the config, such as {"rope_type": "yarn", "factor": 4}.',
)
@click.option(
    "--example-inputs",
    metavar="FILE.npz",
    help="Valid inputs of a tensor model, to check it on and, if need be, to trace it.",
)
@trust_option
def build(
    model: str,
    targets: tuple[str, ...],
    quant: str | None,
    kv: str | None,
    output: str | None,
    dump: str | None,
    no_calibrate: bool,
    **reading: Any,
) -> None:
    """Compile MODEL, and print the artifact's path.

    MODEL is a Hugging Face id or folder, or a GGUF, ONNX, .pt2 or TorchScript file.
    If MODEL is an artifact, the targets are added to it.
    """
    if no_calibrate:
        refuse_flags(["calibrate", "calibration_tokens"], "a build with --no-calibrate")
        reading["calibrate"] = False
    elif reading["calibrate"] == _OWN_TEXT:
        reading["calibrate"] = True
    start = time.monotonic()
    folder = api.build(model, targets, quant, kv=kv, output=output, dump=dump, progress=True, **reading)
    click.echo(f"Built in {time.monotonic() - start:.0f} s.", err=True)
    write_result(f"{folder}\n")
