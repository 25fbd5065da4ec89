"""Connections to real databases, through which the tests run exported queries."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import mlprune

SQL_TYPE_BY_KIND = {"f": "DOUBLE PRECISION", "i": "BIGINT", "b": "BOOLEAN", "M": "TIMESTAMP"}


@dataclass
class Database:
    """A connection that follows Python's database API, and the name of its dialect."""

    dialect: str
    connection: Any

    def create_table(self, frame, name="data", column_types=None):
        """Replace the table `name` with `frame`, in which NaN is NULL. Add the column row_index."""
        frame = frame.assign(row_index=range(len(frame)))
        types = {name: SQL_TYPE_BY_KIND.get(frame[name].dtype.kind, "TEXT") for name in frame}
        types |= column_types or {}
        definitions = ", ".join(f"{quote_name(name)} {types[name]}" for name in frame)
        self.connection.execute(f"DROP TABLE IF EXISTS {quote_name(name)}")
        self.connection.execute(f"CREATE TABLE {quote_name(name)} ({definitions})")
        for column in frame.select_dtypes(["datetime", "datetimetz"]):
            frame[column] = frame[column].astype(str)
        rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        placeholder = "%s" if self.dialect == "postgres" else "?"
        row_placeholders = f"({', '.join([placeholder] * frame.shape[1])})"
        statement = (
            f"INSERT INTO {quote_name(name)} VALUES {', '.join([row_placeholders] * len(rows))}"
        )
        self.connection.execute(statement, [cell for row in rows for cell in row])

    def run_query(self, query):
        """Return the names of the result columns, and the rows."""
        cursor = self.connection.execute(query)
        return [column[0] for column in cursor.description], cursor.fetchall()

    def predict(self, model, frame, column_types=None):
        """Return the outputs of the query of `model` for `frame`, with NaN for NULL."""
        self.create_table(frame, column_types=column_types)
        _, rows = self.run_query(
            mlprune.to_sql(model, dialect=self.dialect, keep_columns="row_index")
        )
        outputs = np.array(rows, float)
        return outputs[outputs[:, 0].argsort(), 1:]


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def start_postgres():
    """Start a private server that listens only on a Unix socket, and yield a connection to it."""
    import psycopg

    programs = [*Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), shutil.which("pg_ctl")]
    if programs[0] is None and not os.environ.get("CI"):
        pytest.skip("PostgreSQL is not installed")
    # The server refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_pg_ctl(*arguments):
            command = [programs[0], "--silent", "--pgdata", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True)

        run_pg_ctl(
            "init", "-o", "--no-sync --auth trust --username test --encoding UTF8 --locale C"
        )
        run_pg_ctl("start", "--log", f"{directory}/log", "-o", f"-h '' -k {directory}")
        try:
            options = {"host": directory, "user": "test", "dbname": "postgres"}
            with psycopg.connect(autocommit=True, **options) as connection:
                yield connection
        finally:
            run_pg_ctl("stop", "--mode", "immediate")
