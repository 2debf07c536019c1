"""Programs that tests start as subprocesses."""
