"""`report` describes one dataset, or several side by side, as facts and as one HTML page.

Each dataset is read once into a *sample* (sample.py): its exact sizes, and the places and columns
of a fixed number of its documents. sections.py turns the samples into the facts of each section.
Most of those are *distributions* (distributions.py), which sort the documents into *levels*, and
quote a few at each level. page.py renders the facts with templates/, and report.py is the call.

To add a section, give `Report` a field for its facts, and include its template in page.html.
"""
