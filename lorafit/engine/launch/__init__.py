"""Starting, watching and stopping the job's processes."""
