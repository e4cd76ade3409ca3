"""Files of shapes: specs, tables, and the logs of other libraries."""
