"""The seal: a second mark that spells a recipient's secret, in the spread carrier's sites.

spec/sealed.md defines it. The cryptography is in `zkcred.seals`.
"""
