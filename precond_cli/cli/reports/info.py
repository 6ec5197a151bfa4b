"""The report of `precond info`."""

from collections.abc import Iterable, Mapping

from precond_cli.cli.reports import describe, report
from precond_cli.cli.reports.listing import Line, Listing
from precond_cli.cli.reports.report import Report, counted
from precond_cli.cli.reports.table import Table
from precond_cli.errors import ExitCode, PrecondError
from precond_cli.formats.base import Scalar
from precond_cli.formats.result_file import RECORDED_BY
from precond_cli.jobs.info import Held, survey


def show_info(addresses: Iterable[str], out: Report, listing: Listing) -> ExitCode:
    """A file that cannot be opened does not stop the others."""
    table, code = Table(out, listing, ()), ExitCode.DONE
    table.headers = ["shape", "type", ""]
    results: dict[str, Mapping[str, Scalar]] = {}
    for address in addresses:
        try:
            for held in survey(address):
                _add(table, held)
                if held.settings and out.wants_text:
                    results[held.path] = held.settings
        except PrecondError as error:
            report.error(error)
            code = max(code, error.exit_code)
    if table.count:
        table.title(counted(table.count, "array"))
        table.finish()
    for path, settings in results.items():
        if RECORDED_BY in settings:
            out.line(f"{path} is a recorded dump, so each layer's leading axes are its rows.")
            continue
        out.line(f"{path} is a result of precond, made with", "bold")
        out.fields([(name, str(value)) for name, value in settings.items() if name != "sources"])
    return code


def _add(table: Table, held: Held) -> None:
    refused = held.refused and report.in_flags(held.refused.cause)
    facts = {"dtype": held.stored_type, "skipped": held.skipped, "refused": refused}
    record = {"input": held.path, "name": held.name, "shape": held.shape, **facts}
    table.records([record | {"settings": dict(held.settings) or None}])
    if table.wants_lines:
        shape = "" if held.shape is None else describe.shape(held.shape) or "scalar"
        remark = ""
        if refused:
            remark = f"refused: {refused}"
        elif held.skipped:
            remark = f"skipped: {held.skipped}"
        cells = [shape, held.stored_type or "", remark]
        table.add(Line(held.path, held.name, cells, {"shape": shape, **facts}, {}))
