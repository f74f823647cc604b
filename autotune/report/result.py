"""The result of a sweep, with its tables, report and exports."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.config import OutputConfig
from autotune.errors import TuneError
from autotune.tuning.record import SweepRecord

if TYPE_CHECKING:
    import polars as pl


class Result(SweepRecord):
    def table(self) -> pl.DataFrame:
        """Returns a table with one row for each route and one column for each knob."""
        from autotune.report.tables import create_table

        return create_table(self.cache)

    def compare(self, earlier: Result) -> pl.DataFrame:
        """Returns each route's status, time and loss in `earlier` and in this sweep."""
        from autotune.report.tables import compare_sweeps

        return compare_sweeps(earlier.cache, self.cache)

    def export_table(self, path: str | PathLike[str]) -> None:
        """Writes the table of routes to `path`, which must end in .csv or .parquet."""
        from autotune.report.tables import export_table

        self.check_destination("--exportTable", Path(path))
        export_table(self.table(), Path(path))

    def report(self, path: str | PathLike[str]) -> None:
        """Writes a self-contained HTML report to `path`."""
        from autotune.report.page import write_page

        self.check_destination("--report", Path(path))
        write_page(self.cache, self.winner, Path(path))

    def export_triton(self, directory: str | PathLike[str]) -> None:
        """Writes the winner to `directory` as a model for Triton Inference Server."""
        from autotune.report.triton import export_triton_model

        if self.winner is None:
            raise TuneError(f"{self.cache.path} has no winner yet. Finish it with --continue.")
        self.check_destination("--exportTriton", Path(directory))
        export_triton_model(self.winner, self.engine, Path(directory).absolute())

    def write_exports(self, outputs: OutputConfig) -> None:
        """Writes the report, the table and the Triton model whose paths are set in `outputs`."""
        for name, path, write in (
            ("report", outputs.report, self.report),
            ("table", outputs.export_table, self.export_table),
            ("Triton model", outputs.export_triton, self.export_triton),
        ):
            if path:
                write(path)
                self.written[name] = path
