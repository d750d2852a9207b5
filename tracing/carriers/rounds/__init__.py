"""The spread carrier on a base that moves: one row for a whole run, and a fresh key every round.

`run_folder` keeps a few of the bases, `reference` regresses them out of a suspect, and `pilots`
finds the rounds whose marks are left. `patterns` serves certified rounds. spec/federation.md has
the bytes.
"""
