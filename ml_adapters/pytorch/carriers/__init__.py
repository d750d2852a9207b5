"""Make each carrier for a live module. A file holds one carrier's `Recipe`.

`catalogue` lists the recipes, `planning` turns those asked for into a release's plans, and
`trainer` trains each copy for the carriers that need it.
"""
