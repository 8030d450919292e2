"""The subcommands and their flags. Each imports its code when it runs, so `--help` is instant."""

import io
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from fusetune.cli import interrupts, offline
from fusetune.cli.options import RESULTS, Arch, Host, Into, Json, Results, Spec, StoredGpu, Target
from fusetune.errors import FusetuneError, say

app = typer.Typer(
    help="Find the fastest correct kernel for an operator, a layer or a model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_ELSEWHERE = "Other machines"


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print("fusetune", metadata.version("fusetune"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Each is handled as it is parsed."""


@app.command()
def init(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="By default, such as gemm.yaml.")
    ] = None,
    op: Annotated[
        str, typer.Option(metavar="NAME", help="An operator, such as elementwise, or graph.")
    ] = "gemm",
) -> None:
    """Write a commented spec to start from."""
    from fusetune.cli.init import write_starter

    write_starter(file, op)


@app.command()
def run(
    spec: Spec,
    trials: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Trials for each shape, or for a model, stored ones included."
        ),
    ] = None,
    more: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="This many new trials, however many are stored."),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Measure the stored failures again.")
    ] = False,
    target: Target = None,
    results: Results = None,
    as_json: Json = False,
) -> None:
    """Tune, resuming from earlier results, and report the confirmed winner."""
    from fusetune.cli.run import run_command

    raise typer.Exit(run_command(spec, trials, target, results, as_json, more, retry_failed))


@app.command()
def check(
    spec: Spec,
    emit: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the source and the binary here.")
    ] = None,
    target: Target = None,
    arch: Arch = None,
    as_json: Json = False,
) -> None:
    """Validate a spec, describe its space and build its starting config. Needs no device."""
    from fusetune.cli.check import check_spec

    check_spec(spec, emit, target, arch, as_json)


@app.command()
def predict(
    spec: Spec,
    top: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="How many to list.")] = 5,
    target: Target = None,
    arch: Arch = None,
    results: Results = None,
    device: StoredGpu = "",
    as_json: Json = False,
) -> None:
    """List the configs that the cost model ranks best. It times nothing, and needs no device."""
    from fusetune.cli.predict import predict_command

    predict_command(spec, top, target, arch, results, device, as_json)


@app.command()
def export(
    spec: Spec,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    target: Target = None,
    results: Results = None,
    device: StoredGpu = "",
    predicted: Annotated[
        bool, typer.Option("--predicted", help="Export the first of `tune predict`, not timed.")
    ] = False,
    arch: Arch = None,
    isa: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="The instruction sets to hold, such as avx512,avx2."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="WORD", help="The C library's name, if not the folder's.")
    ] = None,
) -> None:
    """Write the winner as a library, with its source, config and manifest. Needs no GPU."""
    from fusetune.cli.export import export_command

    export_command(spec, out, target, results, device, predicted, arch, isa, name)


@app.command()
def doctor() -> None:
    """Say what this machine can build and run, and how to get the rest."""
    from fusetune.cli.doctor import print_findings

    print_findings()


@app.command()
def schema() -> None:
    """Print the spec's JSON Schema, for an editor."""
    from fusetune.spec.schema import schema_text

    print(schema_text(), end="")


@app.command(rich_help_panel=_ELSEWHERE)
def serve(
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="By default, the first free from 9090."),
    ] = None,
    host: Host = "127.0.0.1",
    gpu: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Which NVIDIA GPU to offer.")
    ] = None,
    tracker: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join this tracker's pool.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="The pool to join.")] = None,
) -> None:
    """Offer this machine's device to runs elsewhere."""
    from fusetune.cli.serve import serve_device

    serve_device(host, port, gpu, tracker, key)


@app.command(rich_help_panel=_ELSEWHERE)
def tracker(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N")] = 9190,
    host: Host = "127.0.0.1",
) -> None:
    """Pool servers under keys, so that a run measures on all of them at once."""
    from fusetune.cli.serve import track_servers

    track_servers(host, port)


bundle = typer.Typer(help="Tune on a host that has no TVM or no network.", no_args_is_help=True)
app.add_typer(offline.app)
app.add_typer(bundle, name="bundle", rich_help_panel=_ELSEWHERE)


@bundle.command()
def pack(
    spec: Spec,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The archive. For gemm.yaml, it is gemm.pyz."),
    ] = None,
    candidates: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="New ones for each shape. The default is the spec's trials."
        ),
    ] = None,
    target: Target = None,
    arch: Arch = None,
    results: Results = None,
) -> None:
    """Write one archive with the next candidates, and the means to check and time them."""
    from fusetune.cli.bundle import pack_spec

    pack_spec(spec, out, candidates, target, arch, results)


@bundle.command()
def upgrade(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A bundle that was packed before.")],
) -> None:
    """Put this release's code in an older bundle, and keep its candidates."""
    from fusetune.tuning.bundles.archive import upgrade_archive

    upgrade_archive(file)
    print(f"wrote {file}")


@bundle.command("import")
def import_(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="The folders that bundles wrote, or their files."),
    ],
    results: Into = RESULTS,
) -> None:
    """Merge a bundle's measurements into the results. Doing it twice adds nothing."""
    from fusetune.cli.analysis import merge_results

    merge_results(sources, results)
    print("next: pack again for more, or `tune export`")


def main() -> None:
    """Run the `tune` command, and turn a FusetuneError into a message and an exit status."""
    interrupts.listen()
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # for a terminal that has no ± or ×
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except FusetuneError as error:
        say(error)
        sys.exit(error.exit_status)
    finally:
        interrupts.ignore_further()
