import typer
from rich.table import Table

from dcfast.runtime.console import console


def doctor() -> None:
    """Show the devices, the versions and which back ends can run, and check their numbers."""
    from dcfast.doctor import examine

    findings = examine()
    table = Table("", "", "", box=None, show_header=False)
    for finding in findings:
        table.add_row(finding.subject, finding.state, finding.detail)
    console.print(table)
    if any(finding.state == "FAILED" for finding in findings):
        raise typer.Exit(1)
