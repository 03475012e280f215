"""`batch`: answers every row of a file, and resumes after a kill."""
