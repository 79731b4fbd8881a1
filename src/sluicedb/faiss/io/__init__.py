"""The fields of Faiss's file format, and the streams that carry them."""
