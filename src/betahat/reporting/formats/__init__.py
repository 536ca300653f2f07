"""The file formats of a table: one module for each, with the function `render_document(document)`."""
