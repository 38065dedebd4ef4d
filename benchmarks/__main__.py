"""Runs the parts, and prints and saves what they find."""

import importlib
import time
import traceback

import click

from benchmarks import report
from benchmarks.timing import Options

PARTS = (
    *("embeddings", "generation", "engines", "precision", "servers", "grpc", "sharing"),
    *("start", "memory", "attention", "formats", "mobile", "decoding"),
)


def patterns(_context: click.Context, _option: click.Parameter, text: str) -> tuple[str, ...]:
    return tuple(text.lower().split(","))


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--cases", default="*", callback=patterns, help="Rows to measure, such as 'tiny-*,image-json'.")
@click.option("--contestants", default="*", callback=patterns, help="Columns, such as 'torchless*,triton'.")
@click.option("--rounds", type=click.IntRange(1), help="Turns for each contestant. A server's turn is a second.")
@click.option("--paste", is_flag=True, help="Measure nothing, and put the saved results into docs/performance.md.")
def main(
    parts: tuple[str, ...], cases: tuple[str, ...], contestants: tuple[str, ...], rounds: int | None, paste: bool
) -> None:
    """Measure torchless beside its peers. With no PARTS, all are run."""
    if paste:
        report.paste(parts or PARTS)
        return
    options, broken = Options(cases, contestants, rounds), []
    for part in parts or PARTS:
        start = time.monotonic()
        try:
            findings = importlib.import_module(f"benchmarks.{part}").run(options)
            report.publish(part, findings, complete=cases == contestants == ("*",))
        except Exception:  # the other parts are still worth having
            traceback.print_exc()
            broken.append(part)
        click.echo(f"{part} took {time.monotonic() - start:.0f} s\n", err=True)
    if broken:
        raise click.ClickException(f"these parts failed: {', '.join(broken)}")


if __name__ == "__main__":
    main()
