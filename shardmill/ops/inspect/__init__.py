"""TO WRITE: the concepts of this folder."""
