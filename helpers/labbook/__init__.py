"""The lab book: checks and hints, the learners' copies, and grading."""
