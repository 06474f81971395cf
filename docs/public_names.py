"""An MkDocs hook that gives each public name an entry in the API reference."""

import simsearch


def on_page_markdown(markdown: str, **_page: object) -> str:
    names = sorted(simsearch.__all__, key=lambda name: (name.endswith("Error"), name[0].isupper(), name))
    return markdown.replace("<!-- public names -->", "\n\n".join(f"::: simsearch.{name}" for name in names))
