"""Finds the files that a user's sources stand for.

A *source* is a file, a folder, a glob, a URL or a Hub dataset. `locations` lists the files of one
source, and `walk` does that for local folders. `data_files` tells the data in a folder from the
READMEs, scripts and secrets beside it. `listing` joins the sources into one `Listing`, which also
says which files are held out.
"""
