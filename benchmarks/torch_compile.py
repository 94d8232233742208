"""What a call under torch.compile pays to notice edited weights: python -m benchmarks.torch_compile"""

import statistics
import time

import click
import torch
import transformers

from benchmarks.tensor_models import MINILM

_SHAPES = ((1, 16), (8, 128))  # texts and tokens


@click.command()
@click.option("--rounds", default=15, show_default=True)
def main(rounds: int) -> None:
    """The CPU time of MiniLM on one thread, by default and with `freezing`, in turns."""
    model = transformers.AutoModel.from_pretrained(MINILM).eval().requires_grad_(False)
    click.echo(f"{MINILM}, {sum(x.nbytes for x in model.parameters()) / 1e6:.0f} MB of weights")
    sides = {
        name: torch.compile(model, backend="tvmstack", options={"threads": 1, "freezing": frozen})
        for name, frozen in (("default", False), ("freezing", True))
    }
    for shape in _SHAPES:
        ids, times = torch.randint(1000, 30000, shape), {name: list[float]() for name in sides}
        for _ in range(rounds + 1):  # the first may build
            for name, compiled in sides.items():
                start = time.process_time()
                compiled(ids)
                times[name].append((time.process_time() - start) * 1000)
        medians = (f"{name} {statistics.median(found[1:]):.1f} ms" for name, found in times.items())
        click.echo(f"{shape[0]} x {shape[1]} tokens: {', '.join(medians)}")


if __name__ == "__main__":
    main()
