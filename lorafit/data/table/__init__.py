"""CSV and TSV files: records first, then the header among them, then rows."""
