"""tvmstack inspect"""

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from tvm_stack.artifact.conditions import describe
from tvm_stack.artifact.keys import Keys, fingerprint, trusted_keys
from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.artifact.watch import Watch, steadily
from tvm_stack.artifact.weights import Weight
from tvm_stack.cli.common import json_option, print_fields, print_json, trust_option
from tvm_stack.errors import ArtifactError, DeviceError, TrustError

if TYPE_CHECKING:
    from tvm_stack.autotune.record import DeviceRecord
    from tvm_stack.measure.catalog import Catalog

_SIGNED = {
    "unsigned": "none",
    "damaged": "damaged",
    "unchecked": "names the key {key}; not checked, which takes --trust",
    "trusted": "valid, by the trusted key {key}",
}


@click.command()
@click.argument("artifact", type=click.Path(path_type=Path))
@click.option("--kernels", is_flag=True, help="Show what each GPU kernel uses, and the launches in decode.")
@trust_option
@json_option
def inspect(artifact: Path, kernels: bool, as_json: bool, trust: tuple[str, ...] | None = None) -> None:
    """Check an artifact's files, and show what it holds and where it runs. None of its code is loaded."""
    from tvm_stack.artifact.origins import with_paths
    from tvm_stack.artifact.reader import tvm_obstacle
    from tvm_stack.artifact.rebuilding import rebuild_command
    from tvm_stack.measure.catalog import read_catalog

    artifact, keys = artifact.expanduser(), trusted_keys(trust)
    manifest, signature = steadily(lambda watch: _read(artifact, keys, watch))
    if kernels and not any(library.kernels for library in manifest.libraries):
        held = ", ".join(library.target for library in manifest.libraries)
        raise ArtifactError(
            f"{artifact} records no GPU kernels; it has {held}. "
            "Add them with `tvmstack build ARTIFACT --target cuda`, or another GPU target."
        )
    outlooks = {library.target: _outlook(manifest, library) for library in manifest.libraries}
    obstacles = {target: obstacle for target, (obstacle, _) in outlooks.items()}
    own = manifest.parts[0]
    found = {library.target: _records(own, library) for library in manifest.libraries}
    if as_json:
        report = msgspec.to_builtins(manifest)
        for library in (x for part in (report, *report["towers"].values()) for x in part["libraries"]):
            del library["parameters"], library["pools"]
            if not kernels:
                del library["kernels"], library["launches"]
        for library in report["libraries"]:
            library["obstacle"] = obstacles[library["target"]]
            library["devices"] = found[library["target"]]
        print_json(report | {"signature": signature, "chat_format": _chat_format(artifact, manifest)})
        return
    libraries = {
        library.target: _describe(library, *outlooks[library.target]) for library in manifest.libraries
    }
    fields = _summary(known := with_paths(manifest)) | _chat_format(artifact, manifest)
    if known != manifest:
        fields["paths"] = "from this machine's cache; the artifact has only their last names"
    if tvm_obstacle(manifest):
        fields["to rebuild"] = rebuild_command(manifest, artifact)
    print_fields(fields | {"signature": _SIGNED[signature["state"]].format(**signature)})
    click.echo()
    print_fields(libraries)
    for library in manifest.libraries:
        if not obstacles[library.target] or found[library.target]:
            _print_choices(read_catalog(artifact, own, library), library, found[library.target])
        if kernels and library.kernels:
            print_kernels(library)
    for tower in manifest.towers.values() if kernels else ():
        for library in (each for each in tower.libraries if each.kernels):
            click.echo(f"\nKernels of {library.target} in {tower.name}")
            _print_usage(library)


def _read(folder: Path, keys: Keys | None, watch: Watch) -> tuple[Manifest, dict[str, str]]:
    from tvm_stack.artifact.reader import check_files, read_manifest
    from tvm_stack.artifact.signature import read_signature

    check_files(folder, manifest := read_manifest(folder, keys, watch))
    try:
        if (signature := read_signature(folder)) is None:
            return manifest, {"state": "unsigned"}
    except TrustError:
        return manifest, {"state": "damaged"}
    return manifest, {"state": "trusted" if keys else "unchecked", "key": fingerprint(signature.key)}


def _outlook(manifest: Manifest, library: Library) -> tuple[str | None, str | None]:
    """Why no device here would load the library; or the --device that it needs, if `auto` will not do."""
    from tvm_stack.readiness import check_library
    from tvm_stack.runtime.devices import needs_naming, places_of

    reasons, devices = [], []
    for place in places_of(library):
        try:
            check_library(manifest, library, place.index)
        except DeviceError as error:
            reasons.append(str(error))
        else:
            devices.append(f"{library.target}:{place.index}" if needs_naming(place) else None)
    if not devices:
        return reasons[0], None
    return None, devices[0] if all(devices) else None


def _records(manifest: Manifest, library: Library) -> dict[str, "DeviceRecord"]:
    """What this machine's devices have found out about the library, by the device and the mode."""
    from tvm_stack.autotune.record import RecordStore
    from tvm_stack.runtime.devices import obstacle, places_of

    found = dict[str, "DeviceRecord"]()
    for place in places_of(library):
        if not obstacle(library, place.index):
            store = RecordStore(manifest, place, partial(click.echo, err=True))
            records = {mode: store.read(mode) for mode in store.modes()}
            found |= {
                f"{store.device}, {mode}": x for mode, x in records.items() if x and "speed" not in mode
            }
    return found


def _print_choices(catalog: "Catalog", library: Library, records: dict[str, "DeviceRecord"]) -> None:
    from tvm_stack.autotune.schedule_records import Record
    from tvm_stack.autotune.tuner import describe as describe_state
    from tvm_stack.measure.catalog import SHORT_STEPS, sized

    if not records:
        count = sum(len(entry.variants) for entry in catalog.values())
        carried = f"; it has {count} variants of {len(catalog)} kernels" if count > len(catalog) else ""
        click.echo(f"\n{library.target} has not been loaded here{carried}.")
    for place, record in records.items():
        click.echo(f"\n{library.target} on {place}: {describe_state(record)}.")
        fields = {}
        for name, pick in record.chosen.items() if record.state != "failed" else ():
            gain, changes = record.outcomes[name][pick].gain, Record.of(catalog[name].variant(pick).record)
            faster = f", {math.expm1(gain):.0%} faster" if gain else ""
            fields[f"  {name}"] = f"{pick}{faster}" + (f" ({changes})" if changes.lines else "")
            for tokens in SHORT_STEPS:
                if other := record.short.get(sized(name, tokens)):
                    fields[f"  {sized(name, tokens)}"] = other
        if fields:
            print_fields(fields)
        for reason in record.rejected if record.state != "failed" else ():
            click.echo(f"  Passed over {reason}.")


def print_kernels(library: Library) -> None:
    click.echo(f"\nKernels of {library.target}; memory in bytes")
    _print_usage(library)
    if launches := library.launches:
        layer = f"{launches.layer} a layer and " if launches.layer else ""
        click.echo(f"Launches in decode: at most {layer}{launches.step} a step")
        if launches.fewest_step and launches.fewest_step < launches.step:
            layer = f"{launches.fewest_layer} a layer and " if launches.fewest_layer else ""
            click.echo(
                f"For one sequence, with the variants that launch least: {layer}{launches.fewest_step} a step"
            )
    elif library.pools:
        click.echo(f"Launches in decode: not recorded; build the target {library.target} again to count them")


def _print_usage(library: Library) -> None:
    rows = [
        ["KERNEL", "CHIP", "THREADS", "REGISTERS", "SHARED", "LOCAL", "SPILLS", "OCCUPANCY", "TENSOR CORES"]
    ]
    rows += [
        [
            kernel.name,
            kernel.chip if isinstance(kernel.chip, str) else f"sm_{kernel.chip}",
            *(
                "unknown" if count is None else str(count)
                for count in (
                    kernel.threads,
                    kernel.registers,
                    kernel.shared_bytes,
                    kernel.local_bytes,
                    kernel.spill_bytes,
                )
            ),
            "unknown" if kernel.occupancy is None else f"{kernel.occupancy:.0%}",
            "yes" if kernel.tensor_cores else "no",
        ]
        for kernel in sorted(library.kernels, key=lambda kernel: (kernel.name, kernel.chip))
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        click.echo("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))


def _summary(manifest: Manifest) -> dict[str, str]:
    from tvm_stack.runtime.memory import format_bytes

    model = manifest.model if manifest.generates else manifest.tensors
    source = manifest.source
    file_bytes = sum(file.size for file in manifest.files.values())
    return {
        "model": f"{manifest.name} ({model.model_type}, {model.parameters:,} parameters)",
        "source": source.model + (f" at {source.revision}" if source.revision else ""),
        **({"adapter": source.lora} if source.lora else {}),
        "weights": _formats(manifest),
        **(_language_fields(manifest) if manifest.generates else _tensor_fields(manifest)),
        **{f"{modality} tower": _formats(tower) for modality, tower in manifest.towers.items()},
        "files": f"{len(manifest.files)}, all intact, {format_bytes(file_bytes)}",
        "built with": f"tvmstack {manifest.tvmstack_version}, TVM {manifest.tvm_version}",
        "format": f"version {manifest.format_version}",
    }


def _formats(manifest: Manifest) -> str:
    import ml_dtypes  # noqa: F401  (teaches NumPy the size of bf16)

    from tvm_stack.runtime.memory import byte_size, format_bytes

    sizes: Counter[str] = Counter()
    for weight in manifest.weights:
        sizes[weight.format.name] += sum(map(byte_size, weight.arrays.values()))
    formats = ", ".join(f"{format_bytes(size)} {name}" for name, size in sizes.most_common())
    return f"{manifest.quant}: {formats or 'none'}"


def _chat_format(folder: Path, manifest: Manifest) -> dict[str, str]:
    from tvm_stack.engine.chat.formats import described
    from tvm_stack.engine.chat.template_files import load_templates
    from tvm_stack.engine.text.tokenizer import load_tokenizer

    if not manifest.generates or not (manifest.text.has_chat_template or manifest.text.has_tool_template):
        return {}
    tokenizer = load_tokenizer(manifest.text, folder, manifest.model.vocab_size)
    _, template = load_templates(manifest.text, folder, tokenizer, manifest.model.max_context)
    return described(template.format) if template else {}


def _recurrent_fields(manifest: Manifest) -> dict[str, str]:
    from tvm_stack.runtime.memory import byte_size, format_bytes

    kinds = [f"{count} {op}" for op, count in Counter(layer.op for layer in manifest.model.recurrent).items()]
    size = format_bytes(sum(map(byte_size, manifest.libraries[0].slot_pools)))
    return {"recurrent": f"{', '.join(kinds)}; {size} of state a sequence"} if kinds else {}


def _language_fields(manifest: Manifest) -> dict[str, str]:
    from tvm_stack.runtime.memory import byte_size, format_bytes

    model, text, layers = manifest.model, manifest.text, Counter(manifest.model.layers)
    pools = [pool for part in manifest.parts for pool in part.libraries[0].page_pools]
    token_bytes = sum(map(byte_size, pools)) / model.page_size
    return {
        **({"requantized": f"{len(manifest.requantized)} tensors"} if manifest.requantized else {}),
        **_recipe_fields(manifest),
        **_rank_fields(manifest),
        "layers": "; ".join(
            f"{count} with {layer.heads} heads of {layer.head_dim} over {layer.kv_heads} KV heads"
            + (f", latent {layer.latent_dim}" if layer.latent_dim else "")
            + (f", window {layer.window}" if layer.window else "")
            for layer, count in layers.items()
        )
        or "no attention",
        **_recurrent_fields(manifest),
        **({"draft head": model.draft_head.kind} if model.draft_head else {}),
        "context": f"{model.max_context} tokens"
        + (f", beside a source of up to {model.max_source} rows" if model.max_source else ""),
        "vocabulary": f"{model.vocab_size} tokens; "
        + (
            "chat template"
            if text.has_chat_template
            else "no chat template"
            if text.has_tokenizer
            else "no tokenizer"
        ),
        "KV cache": f"{model.kv_dtype}, {format_bytes(token_bytes)} a token"
        + (" within the windows" if any(layer.window for layer in layers) else ""),
        "graph check": f"logits within {manifest.check_error:g} of their spread from Transformers'",
        **({"rounding": manifest.rounding.summary} if manifest.rounding else {}),
    }


def _rank_fields(manifest: Manifest) -> dict[str, str]:
    from tvm_stack.runtime.memory import byte_size, format_bytes

    def size(weights: tuple[Weight, ...]) -> int:
        return sum(byte_size(array) for weight in weights for array in weight.arrays.values())

    return {
        f"rank {index}": f"{format_bytes(size(rank.weights))}, "
        f"{size(rank.weights) / size(manifest.weights):.0%} of the weights; "
        f"{rank.layers[0].heads} heads over {rank.layers[0].kv_heads} KV heads"
        for index, rank in enumerate(manifest.ranks)
    }


def _recipe_fields(manifest: Manifest) -> dict[str, str]:
    from tvm_stack.runtime.memory import format_bytes

    fields = {"rules": ", ".join(manifest.keep)} if manifest.keep else {}
    if manifest.size_budget:
        bits = Counter(weight.format.bits for weight in manifest.weights for _ in weight.parts)
        fields["size budget"] = (
            f"{format_bytes(manifest.size_budget)}: {bits[8]} matrices at q8, {bits[4]} at q4"
        )
    if text := manifest.calibration:
        unseen = f"; {len(text.unseen)} matrices or experts got none" if text.unseen else ""
        unnamed = "a built-in text" if manifest.model.max_source else "the model's own text"
        origin = f"{text.file} (SHA-256 {text.sha256[:12]})" if text.file else unnamed
        fields["calibration"] = f"{text.tokens} tokens of {origin}{unseen}"
    return fields


def _tensor_fields(manifest: Manifest) -> dict[str, str]:
    info, error = manifest.tensors, manifest.check_error
    fields = {
        f"{side} {spec.name}": f"{spec.dtype} [{', '.join(map(str, spec.shape))}]"
        for side, specs in (("input", info.inputs), ("output", info.outputs))
        for spec in specs
    }
    limits = [f"{d.name} from {d.least}" + (f" to {d.most}" if d.most else "") for d in info.dimensions]
    fields["dimensions"] = "; ".join([*limits, *map(describe, info.conditions)]) or "all fixed"
    fields["batching"] = (
        "requests are joined along the first axis" if info.batched else "one request at a time"
    )
    if info.classifier:
        fields["classifies"] = f"pictures, into {len(info.classifier.labels)} labels"
    if (encoder := info.encoder) and encoder.pairs:
        fields["reranking"] = (
            f"{encoder.pairs.activation} scores; up to {encoder.max_tokens} tokens in a pair"
        )
    elif encoder:
        pooling = f"{encoder.pooling} pooling" if encoder.pooling else "only with --pooling"
        normalized = ", normalized" if encoder.normalize else ""
        fields["embeddings"] = f"{pooling}{normalized}; up to {encoder.max_tokens} tokens"
    checked = (
        "not run" if error is None else f"outputs within {error:g} of their size from the source's, at f32"
    )
    return fields | {"graph check": checked}


def _describe(library: Library, obstacle: str | None, device: str | None) -> str:
    needs = library.requires
    chips = [f"sm_{chip}" for chip in needs.cubins] + ([f"PTX {needs.ptx}"] if needs.ptx else [])
    code = ", ".join([f"{needs.system} {needs.machine}", *chips, *filter(None, [needs.chip])])
    if obstacle:
        return f"{code}; not here: {obstacle}"
    return f"{code}; only with --device {device}" if device else f"{code}; runs here"
