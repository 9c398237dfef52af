"""A site's labelled folder: its sheet or class folders, reconciled with its files, and the cached pixels."""
