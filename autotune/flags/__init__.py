"""The command line in trtexec's spelling, and its conversion to a TuneConfig."""
