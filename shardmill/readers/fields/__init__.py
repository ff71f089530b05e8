"""Takes the document out of a *record*, which is a row with named fields.

`sample` looks at a file's first records to find the field that holds the text. `selector` builds
the `Selector` that then takes that field, or fills a template, for every record. `conversations`
converts the common layouts of chat data to one. `kept` gives the values of other fields one form,
whatever the file's format.
"""
