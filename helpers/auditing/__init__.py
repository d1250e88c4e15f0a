"""The capstone: what will change when the learner's own model meets many devices."""
