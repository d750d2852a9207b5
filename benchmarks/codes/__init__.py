"""Codes, decoders and certificates, with no model involved."""
