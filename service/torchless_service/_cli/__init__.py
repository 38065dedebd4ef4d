"""The `torchless` command."""

from typing import Any

import click

import torchless
from torchless_service._cli.inspect import inspect
from torchless_service._cli.run import run
from torchless_service._cli.serve import serve
from torchless_service._cli.verify import verify


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (torchless.Error, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands, commands=[serve, inspect, run, verify], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="torchless")
def main() -> None:
    """Runs PyTorch's exported programs (.pt2, .pte, .ptl, .onnx) without PyTorch."""
