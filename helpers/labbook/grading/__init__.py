"""`batchlab grade`: finding handed-in notebooks, running them, and reporting."""
