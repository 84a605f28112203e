"""What released versions drew and stored. The data files here must never change.

Version 1 of the stored format is commit 1b2afc9's, and version 2 is commit 2aff523's.
"""
