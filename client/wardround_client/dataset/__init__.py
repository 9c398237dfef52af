"""A site's labelled folder as a round uses it: its cases, splits and problems, and the cached pixels."""
