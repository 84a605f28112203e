"""The work on one rank, before and after `cupydecode.distributed` exchanges summaries of rows."""
