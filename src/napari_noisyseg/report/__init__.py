"""The output files of a study: tables, figures, overlays and the report."""
