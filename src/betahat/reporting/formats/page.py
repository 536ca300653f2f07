"""A table as a standalone HTML page."""

from betahat.display.grid import TableDocument
from betahat.display.html import escape_html, render_document_html


def render_document(document: TableDocument) -> str:
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape_html(document.title or "Table")}</title>
</head>
<body style="font:16px/1.35 system-ui, sans-serif;margin:1.5em">
{render_document_html(document)}
</body>
</html>"""
