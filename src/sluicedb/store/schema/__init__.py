"""What a collection holds, and how a caller's ids, metadata, text and vectors are checked and converted to it."""
