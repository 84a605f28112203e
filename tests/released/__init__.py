"""What release 0.1.0 (commit 1b2afc9) drew and stored. The data files here must never change."""
