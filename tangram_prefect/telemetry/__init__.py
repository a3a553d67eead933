"""The record of every action: append-only logs, Parquet, and DuckDB views over both."""
