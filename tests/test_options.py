"""Each option is followed, has no effect, or is refused by name. A new one fails here until it has a row.

A row gives a flag, a value for it, and a verdict for each kind of model:

    F  followed: it changes what reaches the compiler or the loader
    f  followed by the command itself, which its own tests show
    N  no effect: what reaches them is the same, since the kind has nothing that it could act on
    R  refused, with a message that names it
    .  the command takes no model of that kind
"""

import contextlib
import inspect
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import tvm_stack
from tests.artifact.copies import LANGUAGE, TENSOR
from tests.command_line import in_process
from tools import cli_reference
from tvm_stack import loading
from tvm_stack.artifact.keys import make_key_pair
from tvm_stack.checkpoints import hub
from tvm_stack.cli.main import tvmstack
from tvm_stack.errors import TvmStackError

SOURCES = ("hub", "folder", "gguf", "encoder", "onnx", "torch", "language artifact", "tensor artifact")
BUILD = """
--target              cpu-avx2     FFFFFFFF
--quant               f16          FFFFFFRR
--keep                o_proj=f16   FFFRRRRR
--size                250MB        FFFRRRRR
--calibrate           text         FFFRRRRR
--no-calibrate        -            FFFFFFNN  # a tensor model is never calibrated
--calibration-tokens  128          RRRRRRRR  # without --calibrate
--kv                  q8           FFFRRRRR
--tensor-parallel     2            FFFRRRRR
--variants            many         FFFFFFFF
--output              out          FFFFFFFF
--dump                dump         FFFFFFFF
--revision            v2           FRRRRRRR
--trust-remote-code   -            FFFFNFNN  # ONNX files and artifacts come with no code of their own
--lora                adapter      FFFRRRRR
--draft-head          none         FFFRRRRR
--rope-scaling        {}           FFFRRRRR
--language-model-only -            FFFRRRRR
--task                tensor       FFRFFFRR
--example-inputs      inputs.npz   RRRFFFRR
--trust               key.pub      RRRRRRRR  # the artifacts are unsigned
"""
# For the commands below, the kinds are a language model and a tensor model.
DEVICE = """
--device          cpu-portable  FF
--threads         3             FF
--deterministic   -             FF
--no-autotune     -             FF
--trust           key.pub       RR  # they are unsigned
"""
LOADING = f"""{DEVICE}
--max-context     64            FR
--memory          1GB           FF
--cpu-offload-gb  1             FR
--max-batch       3             FF
--batch-wait      5             FF
--step-tokens     32            FR
--max-pause       50            FR
--draft           ngram         FR
"""
LIMITS = "".join(
    f"--max-{name} 1 RR\n"  # neither model takes pictures or sounds
    for name in ("images", "image-bytes", "image-pixels", "audios", "audio-bytes", "audio-seconds")
)
COMMANDS = {
    "build": BUILD,
    "run": re.sub(r"(?m)(?<= [FR])[FR]\b", ".", LOADING)
    + """
--temperature  0.5  f.
--max-tokens   5    f.
--seed         1    f.
--system       be   f.
--raw          -    f.
--no-history   -    f.
--chat-template  a.jinja  F.
--image        text  f.
--audio        text  f.
--language     en    f.
--translate    -     f.
--initial-prompt  a  f.
--output-format  srt f.
"""
    + LIMITS.replace("RR", "R."),
    "serve": LOADING
    + LIMITS
    + """
--host               127.0.0.1  ff
--port               0          ff
--served-model-name  a          ff
--max-queue          1          ff
--max-body           1          Rf
--api-key            a          ff
--cors-origin        a          ff
--allowed-host       a          ff
--drain-timeout      1          ff
--share-prefixes     -          fR
--pooling            cls        RF
--chat-template      a.jinja    FR
--config             a.yaml     ff
--log-format         json       ff
--disable-access-log -          ff
--disable-access-log-for-endpoints /health ff
""",
    "bench": LOADING
    + """
--prompt-tokens  8        fR
--decode-tokens  8        fR
--repeat         1        ff
--size           batch=2  Rf
--json           -        ff
""",
    "profile": DEVICE
    + """
--memory         1GB      FF
--phase          decode   fR
--batch          2        fR
--context        8        fR
--prompt-tokens  8        fR
--size           batch=2  Rf
--repeat         1        ff
--roofline       a.svg    ff
--trace          a.json   ff
--json           -        ff
""",
    "verify": DEVICE
    + """
--source             folder   fR
--lora               adapter  RR  # neither was built with one
--text               text     fR
--tokens             8        fR
--layers             1        fR
--self-test          -        ff
--trust-remote-code  -        fN  # a tensor model's source is not opened
--json               -        ff
""",
    "tune": """
--budget      1m       ff
--device      cpu      ff
--threads     1        ff
--candidates  folder   ff
--propose     url      ff
--propose-model  name  ff
--output      out      ff
--profile     a.toml   ff
--timeout     1m       ff
--restart     -        ff
--carried     -        ff
--trust       key.pub  RR
--json        -        ff
""",
    "inspect": "--kernels - RR  # neither is for a GPU\n--trust key.pub RR\n--json - ff",
    "bundle": "--output a ff\n--runtime-only - ff\n--platform a ff\n--python a ff\n--trust key.pub RR",
    "sign": "--key key ff",
    "keygen": "--passphrase - ff",
    "cache": "",
    "cache list": "--json - ff",
    "cache remove": "--all - ff",
    "targets": "--json - ff",
    "doctor": "--json - ff",
}
# The commands pass their options on to these functions, under these names or their own.
FUNCTIONS = {"build": "build", "load": "serve", "tune": "tune", "bundle": "bundle"}
RENAMED = {"path": "artifact", "autotune": "no_autotune"}
ONLY_IN_PYTHON = {"progress", "dynamic_shapes", "limits"}  # each of the last is a flag
VARIABLES = {
    "TVMSTACK_API_KEY": "serve's --api-key",
    "TVMSTACK_AUTOTUNE": "on or off; anything else is refused",
    "TVMSTACK_FREE_HOST_MEMORY": "a bound in bytes; anything else is refused",
    "TVMSTACK_FREE_MEMORY": "a bound in bytes; anything else is refused",
    "TVMSTACK_PASSPHRASE": "encrypts keygen's key, and opens sign's",
    "TVMSTACK_PROPOSE_KEY": "the key of tune's --propose",
    "TVMSTACK_PYTHON": "a bundle runs on that Python, or not at all",
    "TVMSTACK_RECORDS": "a folder for build and tune, or off, which tune refuses",
    "TVMSTACK_TRUST": "--trust, wherever an artifact is loaded, copied or judged",
    "TVMSTACK_VULKAN_SUBMIT_WORK": "a number of operations; anything else is refused",
}
REFUSALS = {"--quant": "other formats", "--kv": "other formats|--kv", "--kernels": "no GPU kernels"}
REFUSALS["--trust"] = "--trust|is not signed"


class Reached(Exception):
    """With what the compiler or the loader was given."""


def rows(command):
    return [shlex.split(line, comments=True) for line in COMMANDS[command].splitlines() if line]


def reach(*arguments, **named):
    shown = [x() if callable(x) else x for x in arguments if type(x).__name__ != "Progress"]
    raise Reached(repr((shown, named)))


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A folder with each thing that a row names. Nothing gets as far as reading any weights."""
    language = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    files = {
        **{f"{name}/config.json": json.dumps(language) for name in ("folder", "main", "v2")},
        "encoder/config.json": json.dumps({"model_type": "bert", "architectures": ["BertModel"]}),
        "adapter/adapter_config.json": "{}",
        **dict.fromkeys(("adapter/adapter_model.safetensors", "a.onnx", "a.pt2", "text"), "some text"),
        "a.gguf": "GGUF",
        "a.jinja": "{{ messages }}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    make_key_pair(tmp_path / "key")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def outcome(*words):
    try:
        done = in_process(*words)
    except Reached as reached:
        return reached
    assert done.returncode, words
    return done.stderr


def check(command, start, column, stopping=contextlib.nullcontext):
    """`start` is the command line before each flag. `stopping()` ends a command that would load a model."""
    usual = None
    for flag, value, verdicts in rows(command):
        if verdicts[column] in "f.":
            continue
        words = *start, flag, *[value] * (value != "-")
        if verdicts[column] == "R":
            with stopping() if command == "serve" else contextlib.nullcontext():  # it would never end
                found = outcome(*words)
            assert isinstance(found, str) and re.search(REFUSALS.get(flag, flag), found), (flag, found)
        else:
            with stopping():
                usual, found = usual or outcome(*start), outcome(*words)
            assert isinstance(found, Reached) and isinstance(usual, Reached), (flag, found)
            assert (found.args != usual.args) == (verdicts[column] == "F"), flag


def test_every_flag_has_a_row():
    listed = {name: {flag for flag, *_ in rows(name)} for name in COMMANDS}
    assert listed == {
        name: {option.opts[-1] for option in command.params if option.param_type_name == "option"}
        for name, command in cli_reference.commands().items()
    }


def test_every_argument_of_the_api_is_a_flag_or_is_listed():
    assert set(FUNCTIONS) == {name for name in tvm_stack.__all__ if name.islower()} - {"__version__"}
    for function, command in FUNCTIONS.items():
        names = {RENAMED.get(x, x) for x in inspect.signature(getattr(tvm_stack, function)).parameters}
        assert names - ONLY_IN_PYTHON <= {option.name for option in tvmstack.commands[command].params}


def test_every_variable_is_listed():
    paths = [
        path for kind in ("py", "h", "c", "cc") for path in Path(tvm_stack.__path__[0]).rglob(f"*.{kind}")
    ]
    code = "".join(path.read_text() for path in paths)
    assert set(re.findall(r'"(TVMSTACK_\w+)"', code)) == set(VARIABLES)


@pytest.mark.parametrize("source", SOURCES)
def test_building(source, here, monkeypatch):
    monkeypatch.setattr(hub, "download_folder", lambda _, revision, *__, **___: here / (revision or "main"))
    for name in ("language.build_artifact", "targets.add_targets", "tensor.driver.build_tensor_artifact"):
        monkeypatch.setattr(f"tvm_stack.building.{name}", reach)
    for name in ("kinds.read_onnx", "kinds._read_torch", "encoder.pretrained.import_pretrained"):
        monkeypatch.setattr(f"tvm_stack.frontend.{name}", lambda *arguments, **named: (arguments, named))
    artifacts = [shutil.copytree(each, here / each.name) for each in (LANGUAGE, TENSOR)]
    models = ["owner/model", "folder", "a.gguf", "encoder", "a.onnx", "a.pt2", *artifacts]
    column = SOURCES.index(source)
    check("build", ["build", models[column], "--target", "cpu-portable"], column)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("command", "kind"),
    [(name, i) for name in [*COMMANDS][1:] for i in (0, 1) if any(row[2][i] in "FNR" for row in rows(name))],
)
def test_loading(command, kind, monkeypatch):
    load = loading.load_model

    @contextlib.contextmanager
    def stopping():
        def stopped(folder, options, settings, draft, *others):
            for name in ("load_runners", "load_tensor_step"):
                patch.setattr(loading, name, lambda *_: reach(options, settings, draft))
            return load(folder, options, settings, draft, *others)

        with monkeypatch.context() as patch:
            patch.setattr(loading, "load_model", stopped)
            yield

    start = [
        command,
        (LANGUAGE, TENSOR)[kind],
        *{"serve": ["--port", 0], "bundle": ["-o", "out"]}.get(command, []),
    ]
    check(command, start, kind, stopping)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("build folder --lora adapter --lora other", "--lora is given 2 times"),
        ("run LANGUAGE --device cpu --device=cuda", "--device is given 2 times"),
        ("build folder --revision ''", "--revision is empty"),
        ("build folder -o ''", "--output is empty"),
        ("build folder --size 1GB --quant q8", "--quant q8 does not apply"),
        ("build folder --size 1GB --tensor-parallel 2", "--size is for one device"),
        ("run LANGUAGE --raw --system be", "--system needs the chat template"),
        ("bench TENSOR --size batch=1 --size batch=2", "names a dimension twice"),
        ("profile LANGUAGE --phase decode --prompt-tokens 8", "--prompt-tokens is not for --phase decode"),
        ("profile LANGUAGE --phase prefill --batch 2", "--batch is not for --phase prefill"),
        ("profile LANGUAGE --phase prefill --context 8", "--context is not for --phase prefill"),
        ("verify LANGUAGE --self-test --tokens 8", "--tokens are for the comparison"),
        ("tune LANGUAGE --carried -o out", "--output is for tuning that compiles"),
        ("bundle --runtime-only -o out --trust key.pub", "--trust checks an artifact's signature"),
    ],
)
def test_what_another_option_would_leave_unused_is_refused(line, words):
    stored = {"LANGUAGE": LANGUAGE, "TENSOR": TENSOR}
    assert words in outcome(*(stored.get(word, word) for word in shlex.split(line)))


@pytest.mark.usefixtures("here")
def test_arguments_that_only_python_can_give():
    module = torch.nn.Linear(2, 2)
    values = {
        flag[2:].replace("-", "_"): value == "-" or value
        for flag, value, verdicts in rows("build")
        if verdicts[5] == "R"
    }
    for name, value in (values | {"tensor_parallel": 2}).items():  # a module is refused what its file is
        with pytest.raises(TvmStackError, match=f"--{name.replace('_', '-')}"):
            tvm_stack.build(module, "cpu-portable", **{name: value})
    for model in ("folder", "a.onnx", LANGUAGE):
        with pytest.raises(TvmStackError, match="dynamic_shapes does not apply"):
            tvm_stack.build(model, "cpu-portable", output="out", dynamic_shapes=False)
    for function in (getattr(tvm_stack, name) for name in FUNCTIONS):
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.annotation is bool:
                with pytest.raises(TvmStackError, match=f"`{name}` is 'false'"):
                    function(LANGUAGE, "cpu", **{name: "false"})


def test_variables_are_followed_or_refused(here, monkeypatch):
    for name, value, line, words in (
        ("TVMSTACK_AUTOTUNE", "never", ["verify", LANGUAGE], "must be on or off"),
        ("TVMSTACK_FREE_MEMORY", "2GB", ["bench", LANGUAGE], "must be a number of bytes"),
        ("TVMSTACK_TRUST", "key.pub", ["doctor", LANGUAGE], "is not signed"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            done = in_process(*line)
        assert done.returncode == 1 and words in done.stdout + done.stderr, name
    monkeypatch.setenv("TVMSTACK_PASSPHRASE", "secret")
    assert in_process("keygen", "locked").returncode == 0 and "ENCRYPTED" in (here / "locked").read_text()
