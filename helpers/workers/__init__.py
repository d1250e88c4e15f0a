"""`launch`: processes, their output, their collectives and their faults."""
