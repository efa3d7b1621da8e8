"""One rank's side: its weights, its memory, and the thread that runs its steps."""
