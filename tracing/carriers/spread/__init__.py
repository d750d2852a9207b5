"""The default carrier: a faint keyed pattern over all inner weights. It needs no data.

`survey` chooses the sites from the base alone, `marking` writes a row into them, and `reading`
recovers it. `carrier` joins the three for the registry. spec/spread.md has the bytes.
"""
