"""Search algorithms with an ask-and-tell interface. They do no I/O and read no clock."""
