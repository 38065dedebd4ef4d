"""One class for each kind of file. It describes the program, says what it lacks, and saves its graphs."""
