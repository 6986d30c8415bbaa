import typer
from rich.table import Table

from dcfast.errors import UserError
from dcfast.runtime.console import console


def doctor() -> None:
    """Show the devices, the versions and which back ends can run, and check their numbers."""
    try:
        from dcfast.doctor import examine
    except Exception as error:  # A torch and a torchvision that do not match fail as they load.
        raise UserError(
            f"dcfast's dependencies do not load ({type(error).__name__}: {error}). "
            "Reinstall torch and torchvision together, in versions that match."
        ) from None

    findings = examine()
    table = Table("", "", "", box=None, show_header=False)
    for finding in findings:
        table.add_row(finding.subject, finding.state, finding.detail)
    console.print(table)
    if any(finding.state == "FAILED" for finding in findings):
        raise typer.Exit(1)
