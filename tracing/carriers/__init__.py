"""Carriers: how a row goes into a copy, and how a readout comes out of a suspect.

Start with `interface`. `catalogue` lists every carrier.
"""
