"""The terms as one page that needs nothing else, to print or to file."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Template

from wardround.errors import InputError
from wardround.files import write_atomically
from wardround_client.consent.wording import Wording

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Terms of wardround</title>
<style>
  body { font: 11pt/1.45 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem; }
  article + article { break-before: page; margin-top: 4rem; }
  h1 { font-size: 1.3rem; }
  h2 { font-size: 1rem; margin: 1rem 0 0; break-after: avoid; }
  p { margin: 0.2rem 0; }
  h1, p, th, td { overflow-wrap: break-word; }
  table { border-collapse: collapse; width: 100%; margin: 0.6rem 0; }
  th, td { border: 1px solid #888; padding: 0.25rem 0.5rem; text-align: left; }
</style>
</head>
<body>
{% for wording in wordings %}
<article>
<h1>{{ wording.title }}</h1>
{% for section in wording.sections %}
<h2>{{ section.heading }}</h2>
<p>{{ section.text }}</p>
{% if section.table %}
<table>
<thead><tr>{% for cell in section.table[0] %}<th scope="col">{{ cell }}</th>{% endfor %}</tr></thead>
{% for row in section.table[1:] %}
<tr><th scope="row">{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
{% endif %}
{% endfor %}
</article>
{% endfor %}
</body>
</html>
"""


def save_page(path: Path, wordings: Sequence[Wording]) -> None:
    page = Template(_PAGE, autoescape=True, trim_blocks=True).render(wordings=wordings)
    try:
        # A folder's name need not be UTF-8.
        write_atomically(path, page.encode(errors="backslashreplace"))
    except OSError as error:
        cause = f"Cannot write the terms to {path}: {error.strerror}."
        raise InputError("file_unwritable", cause, "What was approved stands. Repeat with another --save.") from None
