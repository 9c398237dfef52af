"""Prints the terms that a site approves."""

import shutil
import textwrap

from wardround_cli.terminal import plain, print_table, say
from wardround_client.consent.wording import Wording

_INDENT = 14
_MAX_WIDTH = 110


def print_terms(wording: Wording) -> None:
    say("")
    say(wording.title)
    width = max(min(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MAX_WIDTH) - _INDENT, 30)
    for section in wording.sections:
        lines = textwrap.wrap(plain(section.text), width, break_long_words=False, break_on_hyphens=False)
        for index, line in enumerate(lines):
            say(f"  {'' if index else section.heading}".ljust(_INDENT) + line)
        if section.table:
            say("")
            print_table(section.table[0], section.table[1:])
            say("")
    say("")
