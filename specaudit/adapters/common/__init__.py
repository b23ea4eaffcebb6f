"""What all sources share: the transcript that each fills in, and its way to a journal."""
