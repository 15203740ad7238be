"""Where each stream resumes, and the receipts that let the next load resume too."""
