"""The `torchless` command."""

import sys
from typing import Any

import click

if sys.platform == "win32":  # before torchless is imported, which would say so in a traceback
    sys.exit("torchless does not run on Windows; use WSL, or its container image")

import torchless
from torchless_service._cli.bench import bench
from torchless_service._cli.compile import compile_programs
from torchless_service._cli.export import export
from torchless_service._cli.inspect import inspect
from torchless_service._cli.options import WANTS_JSON
from torchless_service._cli.profile import profile
from torchless_service._cli.run import run
from torchless_service._cli.serve import serve
from torchless_service._cli.text import print_json, printable
from torchless_service._cli.verify import verify

_INTERRUPTED = 130
_NEXT_STEPS = {
    "InvalidExternalData": "Name each file of weights with --data.",
    "InvalidProgram": "Copy or export the file again.",
}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except click.UsageError as error:
            command = (error.ctx or ctx).command_path
            click.echo(f"Error: {printable(error.format_message())}\nSee `{command} --help`.", err=True)
            ctx.exit(error.exit_code)
        except (torchless.Error, OSError) as error:
            code = error.code if isinstance(error, torchless.Error) else "AccessFailed"
            if ctx.meta.get(WANTS_JSON):
                print_json({"error": str(error), "code": code})
            lines = printable(str(error)), *getattr(error, "__notes__", ()), _NEXT_STEPS.get(code)
            raise click.ClickException("\n".join(filter(None, lines))) from error


@click.group(
    cls=_Commands,
    commands=[serve, export, inspect, run, verify, bench, profile, compile_programs],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="The exit status is 0 for success, 1 for a failure, 2 for a wrong command line, and 130 for Ctrl-C.",
)
@click.version_option(package_name="torchless")
def main() -> None:
    """Runs PyTorch's exported programs (.pt2, .pte, .ptl, TorchScript, .mar, .onnx) without PyTorch."""
