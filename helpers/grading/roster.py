"""What `batchlab grade` prints before anything runs: who was found, and what is in doubt."""

from collections import defaultdict

from helpers.findings.codes import counted
from helpers.grading.spreadsheets import one_line
from helpers.grading.submissions import Class


def roster(found: Class) -> str:
    worked: dict[str, set[str]] = defaultdict(set)
    blank: dict[str, set[str]] = defaultdict(set)
    for submission in found.submissions:
        labs = blank if submission.notebook.blank else worked
        labs[submission.learner] |= set(submission.notebook.labs)
    learners = sorted({*worked, *blank}, key=str.casefold)
    width = max(map(len, learners)) + 2

    lines = [f"Found {counted(len(learners), 'learner')}:"]
    for learner in learners:
        line = f"  {one_line(learner).ljust(width)}{counted(len(worked[learner]), 'lab')}"
        if worked[learner]:
            line += ": " + ", ".join(lab[:2] for lab in sorted(worked[learner]))
        if untouched := blank[learner] - worked[learner]:
            line += f" (and {len(untouched)} untouched)"
        lines.append(line)
    if found.owner_notes:
        lines += ["", "Check whose work this is:", *(f"  {one_line(n)}" for n in found.owner_notes)]
        lines.append(
            "To join files, run with --dry-run --owners owners.csv, and give them the same learner "
            "in that file.\nOne line can name a whole folder. Then grade with --owners owners.csv."
        )
    if found.notes:
        lines += ["", "Notes:", *(f"  {one_line(note)}" for note in found.notes)]
    return "\n".join(lines)
