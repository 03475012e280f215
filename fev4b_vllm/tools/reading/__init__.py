"""Reads rows from files as people save them: text tables, JSON, Parquet and workbooks."""
