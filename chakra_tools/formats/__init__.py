"""The files of a job: the .et codec and the column file."""
