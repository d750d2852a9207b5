"""The judge, who checks a finding from its evidence and trusts nothing of the operator's."""
