"""Files, folders and hub data sets, read as rows."""
