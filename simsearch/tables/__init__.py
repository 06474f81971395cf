"""Reading and writing tables by file ending."""
