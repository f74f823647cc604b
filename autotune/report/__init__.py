"""Presentation of a sweep's results: summaries, tables, the HTML page and deployment files."""
