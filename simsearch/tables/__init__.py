"""The only way in and out: frames, Arrow, files and folders; the choice of columns; ids and keys.

Start at `inputs`, which opens any table as a `Source`. That is read whole, or in blocks as a `Table`.
"""
