"""What a Faiss index holds: a version of one of sluicedb's indexes, and the ids of its rows."""
