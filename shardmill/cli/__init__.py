"""The commands: flags, and what is printed, around one library call each."""
