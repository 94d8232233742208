"""The first token after a picture: `tvmstack serve` beside `llama-server`, on the same threads.

PEER is a folder with bin/llama-server, NAME-Q8_0.gguf and mmproj-NAME-Q8_0.gguf, where NAME is the model's.
For --quant f16 they end in F16. llama.cpp's converter writes the second file with --mmproj.

One client sends both the same JPEG in alternating order, while the other is idle, and times it from the
request to the first token. Each round changes some pixels, so that no cache has seen the picture. The
prompts' tokens are printed too, since the two may cut a picture into different tiles.
"""

import base64
import io
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import click
import httpx
from PIL import Image

from benchmarks.comparison.artifacts import built
from benchmarks.comparison.servers import TVMSTACK, Server, serving
from benchmarks.llama_cpp import PEER_FORMATS
from tvm_stack.building.media_samples import made_up_picture
from tvm_stack.support.host import usable_cores


def first_token(server: Server, picture: Image.Image) -> tuple[float, int]:
    """Seconds, and the prompt's tokens."""
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
    with httpx.Client(trust_env=False, timeout=600) as client:
        start = time.perf_counter()
        response = client.post(f"{server.url}/chat/completions", json=body)
        seconds = time.perf_counter() - start
    if not response.is_success:
        raise click.ClickException(f"{server.url} answered {response.status_code}: {response.text[:500]}")
    return seconds, response.json()["usage"]["prompt_tokens"]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("peer", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="A Hub id or a folder.")
@click.option("--quant", type=click.Choice(["q8", "f16"]), default="q8")
@click.option("--size", type=(int, int), default=(640, 427), help="The picture's width and height.")
@click.option("--device", default="cpu", help="cpu, or one CPU variant.")
@click.option("--rounds", type=click.IntRange(1, 100), default=3)
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores())
@click.option(
    "--artifacts",
    type=click.Path(file_okay=False, path_type=Path),
    default="artifacts",
    help="A folder that keeps our build, which is used again as it is.",
)
def main(
    peer: Path,
    model: str,
    quant: str,
    size: tuple[int, int],
    device: str,
    rounds: int,
    threads: int,
    artifacts: Path,
) -> None:
    name = f"{Path(model).name}-{PEER_FORMATS[quant]}.gguf"
    files = peer / "bin" / "llama-server", peer / name, peer / f"mmproj-{name}"
    if missing := [str(path) for path in files if not path.is_file()]:
        raise click.ClickException(f"Missing: {', '.join(missing)}.")
    artifacts.mkdir(parents=True, exist_ok=True)
    commands: dict[str, list[object]] = {
        "tvmstack": [*TVMSTACK, "serve", built(model, quant, device, artifacts, False), "--device", device],
        "llama.cpp": [files[0], "--model", files[1], "--mmproj", files[2]],
    }
    times: dict[str, list[float]] = {side: [] for side in commands}
    with ExitStack() as stack:
        servers = {
            side: stack.enter_context(serving([*command, "--threads", threads]))
            for side, command in commands.items()
        }
        for index in range(rounds):
            picture = made_up_picture(size[::-1])
            for top in range(0, size[1], 16):  # in every tile
                picture.paste((index * 97 % 256, index * 2, 0), (0, top, size[0], top + 2))
            for side in list(servers)[:: -1 if index % 2 else 1]:
                for server in servers.values():
                    server.settle()
                seconds, tokens = first_token(servers[side], picture)
                times[side].append(seconds)
                click.echo(f"{side}: {seconds:.2f} s for {tokens} tokens", err=True)
    ratios = [theirs / ours for ours, theirs in zip(*times.values(), strict=True)]
    click.echo(", ".join(f"{side} {statistics.median(each):.2f} s" for side, each in times.items()))
    click.echo(f"{statistics.median(ratios):.2f} times as soon ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
