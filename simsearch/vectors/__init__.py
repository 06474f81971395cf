"""Any accepted column, array or constant, read as blocks of a matrix with the rows that are null."""
