"""HTML and SVG for reports and for the notebook's progress display."""
