"""CSV, TSV and Excel files: records first, then the header among them, then rows."""
