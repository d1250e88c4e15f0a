"""`batchlab grade`, in three steps.

1. Find: `submissions.find_class` reads each notebook that `files` lists in a folder or a zip file.
   `owners` decides whose it is, from the names that `names` reads in its path.
2. Run: `batch.grade_class` grades several notebooks at a time, and saves each result. `running`
   starts and watches a process for one notebook, and `kernel` is what that process does.
3. Report: `results` (the tables and the CSV files) and `answers` (the written answers).
"""
