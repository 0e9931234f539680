"""A Griffe extension that turns our docstrings' sections into Markdown for the API reference.

They are in Google's style, with two differences that Griffe's own parser does not know: one entry may
describe several arguments, as in `m, n, k: The sizes`, and an example is plain Python with no prompts.
"""

import re
import textwrap

import griffe

SECTION = re.compile(r"^(Args|Returns|Raises|Example):\n((?:\n*    .*)+)", re.MULTILINE)
ENTRY = re.compile(r"^(\S[^:\n]*): (.*(?:\n +.*)*)", re.MULTILINE)


def as_markdown(section):
    title, body = section[1], textwrap.dedent(section[2])
    match title:
        case "Example":
            return f"**Example**\n\n```python\n{body}\n```"
        case "Returns":
            return f"**Returns:** {body}"
    lines = [f"**{'Arguments' if title == 'Args' else title}**", ""]
    for names, text in ENTRY.findall(body):
        lines.append(f"- **`{names}`**: {' '.join(text.split())}")
    return "\n".join(lines)


class MarkdownSections(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = SECTION.sub(as_markdown, obj.docstring.value)
