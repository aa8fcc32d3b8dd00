"""Reports: run folders read, compared, drawn and written as one page."""
